"""Reading a map-style data set.

Every rank runs the user's sampler to get the same global order (`order.py`), and cuts its own batches of indices from
it (`batch_sharder.py`). A copy of the user's loader then fetches them: its sampler is replaced by one that yields those
indices. Workers ask for indices ahead of time, so the position of each batch waits in a queue until the batch arrives.

The position counts samples of the global order. Resuming skips their indices, and reads none of them.
"""

import copy
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler, SequentialSampler
from typing_extensions import override

from fabric._core import torch_private
from fabric._core.seeds import derive
from fabric._data import workers
from fabric._data.augmentation import Augmentations
from fabric._data.batch_sharder import BatchSharder, RankBatch, skip_batches
from fabric._data.cursor import Order
from fabric._data.nested import nested_objects
from fabric._data.order import Chunks, SamplerRunner, fingerprint
from fabric._data.source import Item, Reading, Source
from fabric.errors import CheckpointError, ConfigError, UsageError


def existing_shard_count(loader: DataLoader[Any]) -> int | None:
    """Among how many ranks the loader's own sampler or data set splits the data, if it does."""
    for part in nested_objects(loader.batch_sampler, loader.sampler):
        count = getattr(part, "num_replicas", None) or getattr(part, "world_size", None)
        if isinstance(part, DistributedSampler) or (hasattr(part, "rank") and isinstance(count, int) and count > 1):
            return count
    return None


def _is_torch_distributed_sampler(sampler: Any, rank: int, ranks: int) -> bool:
    """Whether this is torch's `DistributedSampler` for this very rank, or a subclass that iterates as it does."""
    if not isinstance(sampler, Sampler) or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return False
    return (getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)) == (rank, ranks)


class _RankSampler:
    """Replaces the sampler in the copy of the loader. It yields the indices of the pass that began last."""

    def __init__(self, source: "IndexedSource", original: Any) -> None:
        # A reference cycle would leave persistent workers to the garbage collector, which stalls on them.
        self._source = weakref.proxy(source)
        self._original = original
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._original, name)


class IndexedSource(Source):
    """The source for a map-style data set."""

    def __init__(
        self,
        loader: DataLoader[Any],
        rank: int,
        ranks: int,
        seed: int,
        index: int,
        split: bool,
        exact: bool | None,
        equal_shapes: bool = False,
    ) -> None:
        """See `BatchSharder` for `exact` and `equal_shapes`."""
        super().__init__(loader, rank, ranks, seed, index)
        if loader.num_workers and not loader.in_order:
            raise ConfigError("With in_order=False, batches come in an order that cannot be resumed. Remove it.")
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        outermost = getattr(loader, attribute)
        # With batch_size=None a BatchSampler may be given as the sampler, for a data set that takes lists of indices.
        self._is_batched = attribute == "batch_sampler" or isinstance(outermost, BatchSampler)
        # torch's batching is redone here, with the global batch size. Any other batch sampler's batches are kept.
        is_torch_batching = isinstance(outermost, BatchSampler) and (
            bool(loader.batch_size) or type(outermost).__iter__ is BatchSampler.__iter__
        )
        self._has_custom_batches = self._is_batched and not is_torch_batching
        self._outermost = outermost
        self._sampler: Any = outermost.sampler if is_torch_batching else outermost
        self._runner = SamplerRunner(outermost)

        # DistributedSampler takes every N-th index. The sharder does that instead, since it can count the repeats.
        strided = _is_torch_distributed_sampler(self._sampler, rank, ranks)
        is_split_by_user = not strided and existing_shard_count(loader) is not None
        if exact and is_split_by_user and ranks > 1:
            raise ConfigError(
                f"exact=True cannot remove the repeats of {type(self._sampler).__name__}, which splits the data "
                "itself. Give the loader a sampler of the whole data set."
            )
        self.per_rank = not strided and (is_split_by_user or not split)
        self._sharder = BatchSharder(0, 1) if self.per_rank else BatchSharder(rank, ranks, exact, strided, equal_shapes)

        self._rank_sampler = _RankSampler(self, outermost)
        vars(self.loader)[attribute] = self._rank_sampler  # DataLoader refuses a plain assignment
        self.can_read_ahead = loader.num_workers > 0
        self.shuffles = not isinstance(self._sampler, SequentialSampler)
        self._last_epoch = 0
        self._pass_using_workers: object = None

    def _batch_size_and_drop_last(self) -> tuple[int, bool]:
        if not self._is_batched:
            return 1, False
        return self._outermost.batch_size, self._outermost.drop_last

    def _global_sampler(self) -> Any:
        """The sampler of the global order. For a `DistributedSampler`, that is a copy for a single rank."""
        if not self._sharder.strided:
            return self._sampler
        sampler = copy.copy(self._sampler)
        sampler.rank = 0
        sampler.num_replicas = 1
        sampler.num_samples = sampler.total_size = min(len(sampler.dataset), sampler.total_size)
        return sampler

    def _chunks(self, order: Order) -> Chunks:
        sampler = self._global_sampler()
        if order.variant and self._sharder.strided:
            sampler.seed = derive(sampler.seed, order.variant)  # it shuffles by this and the epoch alone
        return self._runner.chunks(sampler, self.seed_for("order", *order.seed_parts), order.epoch)

    def summary(self, epoch: int) -> list[str]:
        """What must be the same on all ranks for their shards to fit together."""
        sampler = self._global_sampler()
        length = len(sampler) if isinstance(sampler, Sized) else "an unknown number of"
        lines = [f"the sampler has {length} items"]
        if not self._has_custom_batches:
            lines.append(f"batch_size={self._batch_size_and_drop_last()[0]}")
        if not isinstance(sampler, RandomSampler | SequentialSampler):
            self._last_epoch = epoch
            first_chunk = next(self._chunks(Order(epoch)))
            lines.append(f"the order begins {fingerprint(first_chunk, self._has_custom_batches)}")
        return lines

    def has_unequal_steps(self) -> bool:
        """Whether some ranks have one step less than others."""
        if not self._sharder.exact or not isinstance(self._sampler, Sized):
            return False
        first_rank = BatchSharder(0, self.ranks, exact=True)
        last_rank = BatchSharder(self.ranks - 1, self.ranks, exact=True)
        return self._steps(first_rank) != self._steps(last_rank)

    @override
    def __len__(self) -> int:
        return self._steps(self._sharder)

    def _steps(self, sharder: BatchSharder) -> int:
        length = len(self._global_sampler())
        if not self._has_custom_batches:
            return sharder.sample_steps(length, *self._batch_size_and_drop_last())
        if sharder.exact and length % sharder.ranks:  # whether the last batches can be split depends on their sizes
            batches = itertools.chain.from_iterable(self._chunks(Order(self._last_epoch)))
            return sum(1 for _ in sharder.batches(batches, [], 0, lambda: True))
        return math.ceil(length / sharder.ranks)

    @override
    def read(self, order: Order, position: int, saved: dict[str, Any], is_evaluation: Callable[[], bool]) -> Reading:
        self._prepare_datasets(order)
        self._last_epoch = order.epoch
        chunks = self._chunks(order)
        first_chunk = next(chunks)
        state = {"begins": fingerprint(first_chunk, self._has_custom_batches), "shared_order": not self.per_rank}
        items: Iterator[Any] = itertools.chain(first_chunk, itertools.chain.from_iterable(chunks))
        if position and saved["begins"] != state["begins"]:
            chunks.close()
            raise CheckpointError(
                f"The loader cannot resume within epoch {order.epoch}: its order began {saved['begins']}, and now "
                f"begins {state['begins']}. Either the data has changed, or the sampler keeps state between epochs and "
                f"needs a set_epoch method. To skip the rest of this epoch, call loader.set_epoch({order.epoch + 1})."
            )

        head = first_chunk[: self.ranks]
        if self._has_custom_batches:
            rank_batches = self._sharder.batches(skip_batches(items, position), head, position, is_evaluation)
        else:
            remaining = itertools.islice(items, position, None)
            rank_batches = self._sharder.samples(
                remaining, head, position, *self._batch_size_and_drop_last(), is_evaluation
            )
        return self._fetch(rank_batches, chunks, order, position), state.copy

    def _indices(
        self, rank_batches: Iterator[RankBatch], requested: deque[RankBatch], order: Order, augmentations: Augmentations
    ) -> Generator[Any, None, None]:
        """What the loader gets from its sampler. Each batch that it asks for is added to `requested`."""
        has_workers = self.loader.num_workers > 0
        epoch_and_seed = None
        if self._datasets_with_epoch and self.loader.persistent_workers:
            epoch_and_seed = (order.epoch, self.seed_for("data", order.epoch))
        for rank_batch in rank_batches:
            requested.append(rank_batch)
            indices, position, _ = rank_batch
            if has_workers or self.ranks > 1:
                seed = self.seed_for("batch", *order.seed_parts, position, self.rank)
                augmentations.begin_batch(seed)
            if has_workers:
                yield workers.SeededIndices(indices, self._is_batched, seed, epoch_and_seed, seeds_held=self.ranks > 1)
            else:
                yield indices if self._is_batched else indices[0]

    def _fetch(
        self, rank_batches: Iterator[RankBatch], chunks: Chunks, order: Order, start: int
    ) -> Generator[Item, None, None]:
        """Run the user's loader on this rank's indices."""
        requested: deque[RankBatch] = deque()
        augmentations = Augmentations(self.loader, self.rank_random)
        indices = self._indices(rank_batches, requested, order, augmentations)
        self._rank_sampler.indices = indices
        if self._pass_using_workers is not None:
            torch_private.forget_persistent_workers(self.loader)  # or torch would take them from the other pass
        this_pass = self._pass_using_workers = object()
        self.loader.generator.manual_seed(self.seed_for("workers", *order.seed_parts, self.rank))
        position = start
        try:
            for batch in augmentations.around(workers.iterate(self.loader)):
                if requested:
                    _, position, uneven = requested.popleft()
                elif self._sharder.ranks == 1 and start == 0:  # a subclass that ignores its sampler can still run
                    position, uneven = position + 1, None
                else:
                    raise UsageError(
                        f"{type(self.loader).__name__} yields batches that its sampler did not give it, so it cannot "
                        "be split, or resumed within an epoch. Split it yourself, with use_distributed_sampler=False."
                    )
                yield batch, position, uneven
        finally:
            indices.close()
            chunks.close()
            if self._pass_using_workers is this_pass:
                self._pass_using_workers = None

    @override
    def check_can_resume(self, saved: dict[str, Any]) -> None:
        if "begins" not in saved:
            raise CheckpointError("The saved position is that of a stream, but this loader's data set is map-style.")
        saved_samplers = 1 if saved["shared_order"] else saved["world_size"]
        samplers = self.ranks if self.per_rank else 1
        if saved_samplers != samplers:
            raise CheckpointError(
                f"The checkpoint's loader used {_describe_samplers(saved_samplers)}, but this one uses "
                f"{_describe_samplers(samplers)}, so its position cannot be restored. Each rank has its own sampler "
                "if that splits the data itself, or with use_distributed_sampler=False. Resume with the same number "
                "of ranks and the same set-up, or from the end of an epoch."
            )


def _describe_samplers(count: int) -> str:
    return "one shared sampler" if count == 1 else f"a sampler for each of {count} ranks"
