"""Reading a map-style data set.

Every rank runs the user's sampler to get the same global order (`order.py`), and cuts its own batches of indices from
it (`batch_sharder.py`). A copy of the user's loader then fetches them: its sampler is replaced by one that yields those
indices. Workers ask for indices ahead of time, so the position of each batch waits in a queue until the batch arrives.

The position counts samples of the global order. Resuming skips their indices, and reads none of them.
"""

import copy
import dataclasses
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler, SequentialSampler
from typing_extensions import override

from fabric._core.process.seeds import derive
from fabric._core.tensors import torch_private
from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch
from fabric._data.indexed.order import TORCH_SAMPLERS, Chunks, chunks_of_torch_sampler, fingerprint
from fabric._data.reading import fetching
from fabric._data.reading.nested import has_set_epoch, nested_objects
from fabric._data.reading.position import Order
from fabric._data.reading.source import Item, Reading, Source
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
        """See `BatchSharder` for `exact`. XLA needs `equal_shapes` on all ranks."""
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
        self._run_sampler = chunks_of_torch_sampler
        if type(self._sampler) not in TORCH_SAMPLERS or has_set_epoch(outermost):
            from fabric._data.indexed.custom_samplers import SamplerRunner

            self._run_sampler = SamplerRunner(outermost).chunks

        # DistributedSampler takes every N-th index. The sharder does that instead, since it can count the repeats.
        strided = _is_torch_distributed_sampler(self._sampler, rank, ranks)
        is_split_by_user = not strided and existing_shard_count(loader) is not None
        if exact and is_split_by_user and ranks > 1:
            raise ConfigError(
                f"exact=True cannot remove the repeats of {type(self._sampler).__name__}, which splits the data "
                "itself. Give the loader a sampler of the whole data set."
            )
        self.per_rank = not strided and (is_split_by_user or not split)
        sharder = _sharder(self._has_custom_batches, equal_shapes and exact is None)
        self._sharder = sharder(0, 1) if self.per_rank else sharder(rank, ranks, exact, strided)

        self._rank_sampler = _RankSampler(self, outermost)
        vars(self.loader)[attribute] = self._rank_sampler  # DataLoader refuses a plain assignment
        self.can_read_ahead = loader.num_workers > 0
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
        return self._run_sampler(sampler, self.seed_for("order", *order.seed_parts), order.epoch)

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
        first_rank, last_rank = (dataclasses.replace(self._sharder, rank=rank) for rank in (0, self.ranks - 1))
        return self._steps(first_rank) != self._steps(last_rank)

    @override
    def __len__(self) -> int:
        return self._steps(self._sharder)

    def _steps(self, sharder: Any) -> int:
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
            rank_batches = self._sharder.batches(items, head, position, is_evaluation)
        else:
            rank_batches = self._sharder.samples(
                items, head, position, *self._batch_size_and_drop_last(), is_evaluation
            )
        return self._fetch(rank_batches, chunks, order, position), state.copy

    def _fetch(
        self, rank_batches: Iterator[RankBatch], chunks: Chunks, order: Order, start: int
    ) -> Generator[Item, None, None]:
        """Run the user's loader on this rank's indices."""
        requested: deque[RankBatch] = deque()
        recorded = _recorded(rank_batches, requested)
        if self._pass_using_workers is not None:
            torch_private.forget_persistent_workers(self.loader)  # or torch would take them from the other pass
        this_pass = self._pass_using_workers = object()
        self.loader.generator.manual_seed(self.seed_for("workers", *order.seed_parts, self.rank))
        position = start
        try:
            for batch in self._iterate(recorded, order):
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
            recorded.close()
            chunks.close()
            if self._pass_using_workers is this_pass:
                self._pass_using_workers = None

    def _iterate(self, rank_batches: Iterator[RankBatch], order: Order) -> Iterator[Any]:
        """The loader's batches for these indices. Each batch has a seed for its augmentations, where it needs one."""
        is_batched, rank = self._is_batched, self.rank  # the generators below must not refer to this object
        seed_for_batch = partial(derive, self.seed, self.index, "batch", *order.seed_parts)
        seeded = (
            (indices if is_batched else indices[0], seed_for_batch(position, rank))
            for indices, position, _ in rank_batches
        )
        if self.loader.num_workers:
            from fabric._data.reading import workers

            epoch_and_seed = None
            if self.has_set_epoch and self.loader.persistent_workers:
                epoch_and_seed = (order.epoch, self.seed_for("data", order.epoch))
            self._rank_sampler.indices = workers.with_seeds(seeded, is_batched, epoch_and_seed, self.ranks > 1)
            return workers.iterate(self.loader)
        if self.rank_random.is_needed and _may_draw(self.loader):
            from fabric._data.reading.augmentation import Augmentations

            augmentations = Augmentations(self.loader.dataset, self.rank_random)
            self._rank_sampler.indices = augmentations.with_seeds(seeded)
            return augmentations.around(fetching.iterate(self.loader))
        self._rank_sampler.indices = (indices if is_batched else indices[0] for indices, _, _ in rank_batches)
        return fetching.iterate(self.loader)


def _sharder(has_custom_batches: bool, equal_shapes: bool) -> Callable[..., Any]:
    """The kind of `BatchSharder` that a loader needs."""
    if has_custom_batches:
        from fabric._data.indexed.custom_batches import CustomBatchSharder

        return partial(CustomBatchSharder, equal_shapes=equal_shapes)
    if equal_shapes:
        from fabric._data.indexed.equal_shapes import EqualShapesSharder

        return EqualShapesSharder
    return BatchSharder


def _recorded(rank_batches: Iterator[RankBatch], requested: deque[RankBatch]) -> Generator[RankBatch, None, None]:
    for rank_batch in rank_batches:
        requested.append(rank_batch)
        yield rank_batch


def _may_draw(loader: Any) -> bool:
    """False if a batch is only indexed and stacked, which is so quick that a swap of the generators would show."""
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    is_plain = type(dataset) in (data.TensorDataset, Tensor, np.ndarray, list, range)
    return not (is_plain and type(loader) is DataLoader and loader.collate_fn is data.default_collate)
