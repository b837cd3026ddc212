"""Reading a map-style data set: the sampler's order is dealt out, and the user's loader fetches the batches."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fabric._data import order, workers
from fabric._data.deal import Deal, Hand, skip_batches
from fabric._data.layers import layers, tell_epoch
from fabric._data.source import Item, Source
from fabric.errors import CheckpointError, ConfigError, UsageError


def splits_itself(loader: DataLoader[Any]) -> bool:
    """Whether a sampler of the loader gives each rank a share already."""
    return any(
        isinstance(layer, DistributedSampler) or (hasattr(layer, "rank") and (_ranks_of(layer) or 1) > 1)
        for layer in layers(loader.batch_sampler, loader.sampler)
    )


def _ranks_of(layer: Any) -> int | None:
    return getattr(layer, "num_replicas", None) or getattr(layer, "world_size", None)


class _Hands:
    """Stands in the loader where its sampler was."""

    def __init__(self, source: "IndexedSource", users: Any) -> None:
        self._source, self._users = source, users
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices

    def __len__(self) -> int:
        return len(self._source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._users, name)


class IndexedSource(Source):
    """The position counts samples of the global order."""

    def __init__(
        self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int, split: bool, exact: bool
    ) -> None:
        super().__init__(loader, rank, ranks, seed, index)
        if loader.num_workers and not loader.in_order:
            raise ConfigError("in_order=False gives batches in an order that no position describes. Remove it.")
        self._batcher: Any = loader.batch_sampler
        self._custom = loader.batch_size is None and self._batcher is not None
        self._custom &= type(self._batcher).__iter__ is not BatchSampler.__iter__ if self._custom else False
        self._sampler: Any = (
            self._batcher if self._custom else (self._batcher if self._batcher is not None else loader).sampler
        )
        sampler = self._sampler
        # torch's own sampler takes every N-th index. That is done here instead, where the repeats can be counted.
        strided = type(sampler).__iter__ is DistributedSampler.__iter__ and (sampler.rank, sampler.num_replicas) == (
            rank,
            ranks,
        )
        self._split_by_user = splits_itself(loader) and not strided
        self.per_rank = not strided and (self._split_by_user or not split)
        self._deal = Deal(0, 1) if self.per_rank else Deal(rank, ranks, exact, strided)
        if exact and self._split_by_user and ranks > 1:
            raise ConfigError(
                f"exact=True cannot take the repeats out of {type(sampler).__name__}, which splits the data itself. "
                "Give the loader a sampler of the whole data set."
            )
        self._hands = _Hands(self, loader.sampler if self._batcher is None else self._batcher)
        vars(self.loader)["sampler" if self._batcher is None else "batch_sampler"] = self._hands
        self.reads_ahead = loader.num_workers > 0
        self._fingerprint: list[int] = []
        self._datasets = layers(loader.dataset)

    def _shape(self) -> tuple[int, bool]:
        return (1, False) if self._batcher is None else (self._batcher.batch_size, self._batcher.drop_last)

    def _whole_sampler(self) -> Any:
        if not self._deal.strided:
            return self._sampler
        whole, count = copy.copy(self._sampler), len(self._sampler.dataset)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = min(count, self._sampler.total_size)
        return whole

    def _chunks(self, epoch: int) -> Iterator[list[Any]]:
        if self._deal.strided:
            tell_epoch([self._sampler], epoch)
        return order.chunks(self._whole_sampler(), self.derive("order", epoch), epoch)

    def summary(self, epoch: int) -> list[str]:
        """What must be the same on all ranks for their shares to fit together."""
        sampler = self._whole_sampler()
        lines = [f"the sampler has {len(sampler) if isinstance(sampler, Sized) else 'an unknown number of'} items"]
        if not self._custom:
            lines.append(f"batch_size={self._shape()[0]}")
        if not isinstance(sampler, RandomSampler | SequentialSampler):
            lines.append(f"the order begins {order.fingerprint(next(self._chunks(epoch)), self._custom)}")
        return lines

    def is_uneven(self) -> bool:
        """Whether some ranks have a step less than others."""
        if not self._deal.exact or not isinstance(self._sampler, Sized):
            return False
        first, last = (Deal(rank, self.ranks, exact=True) for rank in (0, self.ranks - 1))
        return self._steps(first) != self._steps(last)

    def __len__(self) -> int:
        return self._steps(self._deal)

    def _steps(self, deal: Deal) -> int:
        count = len(self._whole_sampler())
        if not self._custom:
            return deal.sample_steps(count, *self._shape())
        if deal.exact and count % deal.ranks:  # whether the last batches can be cut depends on their sizes
            return sum(1 for _ in deal.batches(itertools.chain.from_iterable(self._chunks(0)), [], 0))
        return -(-count // deal.ranks)

    def _deal_out(self, epoch: int, position: int, saved: dict[str, Any] | None) -> Iterator[Hand]:
        chunks = self._chunks(epoch)
        first = next(chunks)
        self._fingerprint = order.fingerprint(first, self._custom)
        if position and saved and saved["begins"] != self._fingerprint:
            raise CheckpointError(
                f"The loader cannot go on within epoch {epoch}: its order began {saved['begins']}, and now begins "
                f"{self._fingerprint}. Either the data has changed, or the sampler keeps state between epochs and needs "
                f"a set_epoch method. To give up the rest of this epoch, call loader.set_epoch({epoch + 1})."
            )
        items, head = itertools.chain(first, itertools.chain.from_iterable(chunks)), first[: self.ranks]
        if self._custom:
            return self._deal.batches(skip_batches(items, position), head, position)
        return self._deal.samples(itertools.islice(items, position, None), head, position, *self._shape())

    def read(self, epoch: int, position: int, saved: dict[str, Any] | None) -> Iterator[Item]:
        dealt: deque[Hand] = deque()
        batched, seeded = self._batcher is not None, self.loader.num_workers > 0
        hands = self._deal_out(epoch, position, saved)

        def indices() -> Iterator[Any]:
            for hand in hands:
                dealt.append(hand)
                if seeded:
                    yield workers.Seeded(hand[0], batched, self.derive("batch", epoch, hand[1], self.rank), epoch)
                else:
                    yield hand[0] if batched else hand[0][0]

        tell_epoch(self._datasets, epoch)
        self._hands.indices = indices()
        self.loader.generator.manual_seed(self.derive("workers", epoch, self.rank))
        for batch in workers.iterate(self.loader):
            if dealt:
                _, position, padding = dealt.popleft()
                yield batch, position, padding
            elif self._deal.ranks == 1 and not saved:
                position += 1
                yield batch, position, 0
            else:
                raise UsageError(
                    f"{type(self.loader).__name__} yields batches that its sampler did not give it, so it cannot be "
                    "split or resumed. Split it yourself, and pass use_distributed_sampler=False."
                )

    def state(self) -> dict[str, Any]:
        return {"begins": self._fingerprint, "shared_order": not self.per_rank}

    def check(self, saved: dict[str, Any]) -> None:
        if "begins" not in saved:
            raise CheckpointError("The saved position is that of a stream, but this loader's data set is map-style.")
        if saved["world_size"] != self.ranks and self._split_by_user:
            raise CheckpointError(
                f"{type(self._sampler).__name__} splits the data itself, so a position saved on {saved['world_size']} "
                f"rank(s) means nothing on {self.ranks}. Resume on as many, or from the end of an epoch."
            )
