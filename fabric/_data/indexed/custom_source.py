"""Reading a map-style data set whose order does not come from a plain sampler.

It may come from a sampler or a batch sampler of the user's, from torch's `DistributedSampler`, or from a sampler or
data set that splits the data among the ranks by itself.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler
from typing_extensions import override

from fabric._core.process.seeds import derive
from fabric._data.indexed.batch_sharder import BatchSharder, RankBatch
from fabric._data.indexed.custom_batches import CustomBatchSharder
from fabric._data.indexed.custom_samplers import SamplerRunner
from fabric._data.indexed.last_batch import sharder_class
from fabric._data.indexed.order import TORCH_SAMPLERS, Chunks
from fabric._data.indexed.source import IndexedSource, existing_shard_count
from fabric._data.reading.nested import has_set_epoch, sized_len
from fabric._data.reading.position import Order
from fabric.errors import ConfigError


def check_tensor_parallel_sampler(loader: DataLoader[Any], data_world_size: int, world_size: int) -> None:
    """Raise if the loader would give other batches to ranks that need the same."""
    if data_world_size < world_size and existing_shard_count(loader) == world_size:
        raise ConfigError(
            f"The loader's sampler splits the data among all {world_size} ranks, but the ranks of a "
            "tensor-parallel group need the same batches. Give the loader a sampler of the whole data set."
        )


class CustomSource(IndexedSource):
    """The source for such a loader."""

    @override
    def _read_sampler(self, split: bool, exact: bool | None, equal_shapes: bool) -> None:
        outermost = self._outermost
        # torch's batching is redone, with the global batch size. Any other batch sampler's batches are kept.
        is_torch_batching = isinstance(outermost, BatchSampler) and (
            bool(self.original.batch_size) or type(outermost).__iter__ is BatchSampler.__iter__
        )
        self._has_custom_batches = self._is_batched and not is_torch_batching
        self._sampler = outermost.sampler if is_torch_batching else outermost
        self._runner = SamplerRunner(outermost)
        self._last_epoch = 0

        # DistributedSampler takes every N-th index. The sharder does that instead, since it can count the repeats.
        strided = _is_torch_distributed_sampler(self._sampler, self.rank, self.ranks)
        is_split_by_user = not strided and existing_shard_count(self.original) is not None
        if exact and is_split_by_user and self.ranks > 1:
            raise ConfigError(
                f"exact=True cannot remove the repeats of {type(self._sampler).__name__}, which splits the data "
                "itself. Give the loader a sampler of the whole data set."
            )
        self.per_rank = not strided and (is_split_by_user or not split)
        if self.per_rank:
            self.sharder = CustomBatchSharder(0, 1) if self._has_custom_batches else BatchSharder(0, 1)
        elif self._has_custom_batches:
            self.sharder = CustomBatchSharder(self.rank, self.ranks, exact, equal_shapes=equal_shapes)
        else:
            self.sharder = sharder_class(exact, equal_shapes)(self.rank, self.ranks, exact, strided)

    def _global_sampler(self) -> Any:
        """The sampler of the global order. For a `DistributedSampler`, that is a copy for a single rank."""
        if not self.sharder.strided:
            return self._sampler
        sampler = copy.copy(self._sampler)
        sampler.rank = 0
        sampler.num_replicas = 1
        sampler.num_samples = sampler.total_size = min(len(sampler.dataset), sampler.total_size)
        return sampler

    @override
    def _chunks(self, order: Order) -> Chunks:
        self._last_epoch = order.epoch
        if type(self._sampler) in TORCH_SAMPLERS and not has_set_epoch(self._outermost):
            return super()._chunks(order)
        sampler = self._global_sampler()
        if order.variant and self.sharder.strided:
            sampler.seed = derive(sampler.seed, order.variant)  # it shuffles by this and the epoch alone
        return self._runner.chunks(sampler, self.seed_for("order", *order.seed_parts), order.epoch)

    @override
    def _fingerprint(self, items: Iterable[Any]) -> list[int]:
        return super()._fingerprint(itertools.chain.from_iterable(items) if self._has_custom_batches else items)

    @override
    def _batch_size_and_drop_last(self) -> tuple[int, bool]:
        """A custom batch is one item of the order."""
        return (1, False) if self._has_custom_batches else super()._batch_size_and_drop_last()

    @override
    def length(self) -> int | None:
        return sized_len(self._global_sampler())

    @override
    def __len__(self) -> int:
        sharder = self.sharder
        length = len(self._global_sampler())
        if not isinstance(sharder, CustomBatchSharder):
            return sharder.sample_steps(length, *self._batch_size_and_drop_last())
        if sharder.exact and length % sharder.ranks:  # whether the last batches can be split depends on their sizes
            batches = itertools.chain.from_iterable(self._chunks(Order(self._last_epoch)))
            return sum(1 for _ in sharder.batches(batches, [], 0, lambda: True))
        return math.ceil(length / sharder.ranks)

    @override
    def _cut(
        self, items: Iterator[Any], head: list[Any], position: int, is_evaluation: Callable[[], bool]
    ) -> Iterator[RankBatch]:
        if isinstance(self.sharder, CustomBatchSharder):
            return self.sharder.batches(items, head, position, is_evaluation)
        return super()._cut(items, head, position, is_evaluation)


def _is_torch_distributed_sampler(sampler: Any, rank: int, ranks: int) -> bool:
    """Whether this is torch's `DistributedSampler` for this very rank, or a subclass that iterates as it does."""
    if not isinstance(sampler, Sampler) or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return False
    return (getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)) == (rank, ranks)
