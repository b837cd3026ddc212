"""Reading a map-style data set.

Every rank runs the user's sampler to get the same global order (`order.py`), and cuts its own batches of indices from
it (`batch_sharder.py`). A copy of the user's loader then fetches them: its sampler is replaced by one that yields those
indices. Workers ask for indices ahead of time, so the position of each batch waits in a queue until the batch arrives.

The position counts samples of the global order. Resuming skips their indices, and reads none of them.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler
from typing_extensions import override

from fabric._core.process.seeds import derive
from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch
from fabric._data.indexed.order import TORCH_SAMPLERS, Chunks, chunks_of_torch_sampler
from fabric._data.reading import fetching
from fabric._data.reading.nested import nested_objects, sized_len
from fabric._data.reading.position import Order
from fabric._data.reading.source import Item, Reading, Source
from fabric.errors import ConfigError, UsageError


def existing_shard_count(loader: DataLoader[Any]) -> int | None:
    """Among how many ranks the loader's own sampler or data set splits the data, if it does."""
    for part in nested_objects(loader.batch_sampler, loader.sampler):
        count = getattr(part, "num_replicas", None) or getattr(part, "world_size", None)
        if isinstance(part, DistributedSampler) or (hasattr(part, "rank") and isinstance(count, int) and count > 1):
            return count
    return None


def has_plain_sampler(loader: DataLoader[Any]) -> bool:
    """Whether one of torch's own samplers makes the order, of all the data, and torch's batching cuts it."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return type(inner) in TORCH_SAMPLERS and existing_shard_count(loader) is None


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
    """The source for a map-style data set with a plain sampler. `custom_source.py` extends it to all others."""

    def __init__(
        self,
        loader: DataLoader[Any],
        rank: int,
        ranks: int,
        seed: int,
        index: int,
        split: bool,
        exact: bool | None,
        equal_shapes: bool,
    ) -> None:
        """See `BatchSharder` for `exact`. XLA needs `equal_shapes` on all ranks."""
        super().__init__(loader, rank, ranks, seed, index)
        if loader.num_workers and not loader.in_order:
            raise ConfigError("With in_order=False, batches come in an order that cannot be resumed. Remove it.")
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._outermost = outermost = getattr(loader, attribute)
        # With batch_size=None a BatchSampler may be given as the sampler, for a data set that takes lists of indices.
        self._is_batched = attribute == "batch_sampler" or isinstance(outermost, BatchSampler)
        self._read_sampler(split, exact, equal_shapes and exact is None)
        self._rank_sampler = _RankSampler(self, outermost)
        vars(self.loader)[attribute] = self._rank_sampler  # DataLoader refuses a plain assignment

    def _read_sampler(self, split: bool, exact: bool | None, equal_shapes: bool) -> None:
        """Find the sampler of single indices, and choose how its order is divided among the ranks."""
        self._sampler: Any = self._outermost.sampler if self._is_batched else self._outermost
        self.per_rank = not split
        self.sharder = BatchSharder(self.rank, self.ranks) if split else BatchSharder(0, 1)
        if split and (exact is not None or equal_shapes):
            from fabric._data.indexed.last_batch import sharder_class

            self.sharder = sharder_class(exact, equal_shapes)(self.rank, self.ranks, exact)

    def _batch_size_and_drop_last(self) -> tuple[int, bool]:
        if not self._is_batched:
            return 1, False
        return self._outermost.batch_size, self._outermost.drop_last

    def _chunks(self, order: Order) -> Chunks:
        return chunks_of_torch_sampler(self._sampler, self.seed_for("order", *order.seed_parts))

    def _fingerprint(self, items: Iterable[Any]) -> list[int]:
        """The first indices of an order, by which a different order can be recognized."""
        return [int(index) for index in itertools.islice(items, 16) if isinstance(index, Integral)]

    def summary(self, epoch: int) -> list[str]:
        """What must be the same on all ranks for their shards to fit together."""
        lines = [f"the sampler has {self.length()} items", f"batch_size={self._batch_size_and_drop_last()[0]}"]
        if not isinstance(self._sampler, RandomSampler | SequentialSampler):
            lines.append(f"the order begins {self._fingerprint(next(self._chunks(Order(epoch))))}")
        return lines

    def length(self) -> int | None:
        """The number of items in the global order, if it is known."""
        return sized_len(self._sampler)

    @override
    def __len__(self) -> int:
        return self.sharder.sample_steps(len(self._sampler), *self._batch_size_and_drop_last())

    @override
    def read(self, order: Order, position: int, saved: dict[str, Any], is_evaluation: Callable[[], bool]) -> Reading:
        chunks = self._chunks(order)
        first_chunk = next(chunks)
        state: dict[str, Any] = {"begins": self._fingerprint(first_chunk), "shared_order": not self.per_rank}
        if position:
            from fabric._data.restore import check_same_order

            check_same_order(saved["begins"], state["begins"], order.epoch)
        items = itertools.chain(first_chunk, itertools.chain.from_iterable(chunks))
        rank_batches = self._cut(items, first_chunk[: self.ranks], position, is_evaluation)
        return self._fetch(rank_batches, chunks, order, position), state.copy

    def _cut(
        self, items: Iterator[Any], head: list[Any], position: int, is_evaluation: Callable[[], bool]
    ) -> Iterator[RankBatch]:
        return self.sharder.samples(items, head, position, *self._batch_size_and_drop_last(), is_evaluation)

    def _fetch(
        self, rank_batches: Iterator[RankBatch], chunks: Chunks, order: Order, start: int
    ) -> Generator[Item, None, None]:
        """Run the user's loader on this rank's indices."""
        requested: deque[RankBatch] = deque()
        recorded = _recorded(rank_batches, requested)
        self.loader.generator.manual_seed(self.seed_for("workers", *order.seed_parts, self.rank))
        position = start
        try:
            for batch in self._iterate(recorded, order):
                if requested:
                    _, position, uneven = requested.popleft()
                elif self.sharder.ranks == 1 and start == 0:  # a subclass that ignores its sampler can still run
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

            self._rank_sampler.indices = workers.with_seeds(seeded, is_batched, self, order.epoch)
            return workers.iterate_alone(self.loader)
        if self.rank_random.is_needed and _may_draw(self.loader):
            from fabric._data.reading.augmentation import Augmentations

            augmentations = Augmentations(self.loader.dataset, self.rank_random)
            self._rank_sampler.indices = augmentations.with_seeds(seeded)
            return augmentations.around(fetching.iterate(self.loader))
        self._rank_sampler.indices = (indices if is_batched else indices[0] for indices, _, _ in rank_batches)
        return fetching.iterate(self.loader)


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
