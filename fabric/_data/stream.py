"""Reading an `IterableDataset`, or stream, which has no indices.

A stream is either read by each rank for itself, or split: every rank reads all of it and keeps every N-th batch. It
resumes through the `state_dict` of the loader or the data set if there is one, and otherwise by replay: the epoch is
read again up to the position. Both splitting and replay need the stream to be repeatable, so it never draws from the
loop's random state, and its workers start anew in each pass.

The position counts the samples that all ranks have consumed, as if every batch were full.
"""

import copy
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from fabric._core import tree
from fabric._core.seeds import PrivateRandom, seeds_workers
from fabric._data import workers
from fabric._data.cursor import Order
from fabric._data.default_device import cpu_as_default_device
from fabric._data.source import Item, Reading, Source
from fabric.errors import CheckpointError

_END = object()


class StreamSource(Source):
    """The source for an `IterableDataset`."""

    def __init__(
        self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int, split: bool, exact: bool
    ) -> None:
        super().__init__(loader, rank, ranks, seed, index)
        self.per_rank = not split
        self._exact = exact
        # A persistent worker would keep the last epoch's copy of the data set, and its random state.
        vars(self.loader)["persistent_workers"] = False
        self._batch_size = loader.batch_size or 1
        self._stateful = _find_stateful(self.loader)
        """The loader or data set whose `state_dict` holds the position, or None if the stream is replayed."""
        self.can_read_ahead = loader.num_workers > 0 and self._stateful is None
        self._last_reading: object = None
        self._ended = False
        """Whether the stream has run out. Its own state may not show that, since many streams rewind at their end."""
        if self._stateful is loader.dataset and loader.batch_size:
            self._collate = loader.collate_fn
            self.loader.collate_fn = self._collate_and_detect_end

    def _collate_and_detect_end(self, samples: list[Any]) -> Any:
        self._ended = len(samples) < self._batch_size
        return self._collate(samples)

    @override
    def __len__(self) -> int:
        batches = len(self.loader)
        if self.per_rank:
            return batches
        if self._exact:
            return len(range(self.rank, batches, self.ranks))
        return math.ceil(batches / self.ranks)

    @override
    def read(self, order: Order, position: int, saved: dict[str, Any]) -> Reading:
        this_reading = self._last_reading = object()
        # A checkpoint without this key was saved in a pass whose seeds were the same on all ranks.
        by_rank = self.per_rank and (not position or saved.get("seeded_by_rank", False))

        def state() -> dict[str, Any]:
            stream_state = None
            # If a later pass, even a peek, has changed the stream's own state, this pass can only be replayed.
            if self._stateful is not None and self._last_reading is this_reading:
                stream_state = copy.deepcopy(self._stateful.state_dict())
            return {
                "stream": stream_state,
                "ended": stream_state is not None and self._ended,
                "seeded_by_rank": by_rank,
                **self._settings(),
            }

        self._prepare_datasets(order)
        self._ended = bool(position and saved["ended"])
        samples_per_batch = self._batch_size * self.ranks if self.per_rank else self._batch_size
        consumed_batches = position // samples_per_batch
        if self._ended:
            batches: Iterator[Any] = iter(())
        elif position and saved["stream"] is not None and self._stateful is not None:
            self._stateful.load_state_dict(copy.deepcopy(saved["stream"]))
            batches = self._batches(order, consumed_batches, replayed=0, by_rank=by_rank)
        else:
            batches = self._batches(order, 0, replayed=consumed_batches, by_rank=by_rank)
        return self._shard(batches, position, samples_per_batch), state

    def _shard(self, batches: Iterator[Any], position: int, samples_per_batch: int) -> Generator[Item, None, None]:
        """This rank's batches. If the last step has none for it, it repeats another rank's."""
        rank = 0 if self.per_rank else self.rank
        ranks = 1 if self.per_rank else self.ranks
        while step := list(itertools.islice(batches, ranks)):
            position += samples_per_batch * len(step)
            if len(step) < ranks:
                self._ended = True
            if rank < len(step):
                yield step[rank], position, 0
            elif not self._exact:
                padding = _row_count(step[-1]) if self.loader.batch_size else 1
                yield step[-1], position, padding

    def _batches(self, order: Order, first_number: int, replayed: int, by_rank: bool) -> Iterator[Any]:
        """The stream's batches, read on private random state.

        `first_number` is the place in the epoch of the first one that is read. The first `replayed` are dropped.
        """
        seed_rank = self.rank if by_rank or (self.per_rank and seeds_workers()) else 0
        self.loader.generator.manual_seed(self.seed_for("workers", *order.seed_parts, seed_rank))
        if self.loader.num_workers:
            yield from itertools.islice(workers.iterate(self.loader), replayed, None)
            return

        parts: tuple[Any, ...] = (*order.seed_parts, "rank", self.rank) if by_rank and self.rank else order.seed_parts
        private_random = PrivateRandom(self.seed_for("stream", *parts))
        batches = _lazily(self.loader)
        if self._stateful is None:  # nothing else runs during a replay, so the random state is swapped only once
            batches = itertools.islice(batches, replayed, None)
            replayed = 0
        for number in itertools.count(first_number):
            if self._stateful is not None:  # it may resume at any batch without replay, so each batch has its own seed
                private_random.restart(self.seed_for("stream", *parts, number))
            with private_random, cpu_as_default_device():
                batch = next(batches, _END)
            if batch is _END:
                return
            if number >= replayed:
                yield batch

    def _settings(self) -> dict[str, Any]:
        """What decides how the stream is cut into batches."""
        return {
            "split_stream": not self.per_rank,
            "state_dict": self._stateful is not None,
            "batch_size": self._batch_size,
            "num_workers": self.loader.num_workers,
        }

    @override
    def check_can_resume(self, saved: dict[str, Any]) -> None:
        if "stream" not in saved:
            raise CheckpointError("The saved position is that of a map-style data set, but this loader reads a stream.")
        required = self._settings()
        samples_per_batch = self._batch_size
        if self.per_rank:
            required["world_size"] = self.ranks
            samples_per_batch *= self.ranks
        can_reach_position = saved["stream"] is not None or saved["position"] % samples_per_batch == 0
        if can_reach_position and self.loader.num_workers <= 1 and self._stateful is not self.loader:
            del required["batch_size"]  # the samples come in one sequence, which can be cut into other batches
        for name, value in required.items():
            if saved[name] != value:
                raise CheckpointError(
                    f"This stream cannot resume within an epoch with {name}={value}, because it was saved with "
                    f"{name}={saved[name]}. Resume with that, or from the end of an epoch. Only with split_stream=True "
                    "can the number of ranks change."
                )


def _lazily(loader: DataLoader[Any]) -> Iterator[Any]:
    """The loader's batches. Its iterator, which may draw random numbers as it starts, is made for the first one."""
    yield from workers.iterate(loader)


def _find_stateful(loader: DataLoader[Any]) -> Any:
    """The loader or its data set, if one of them has a state dict that holds the position."""
    if _has_shuffle_buffer(getattr(loader.dataset, "_ex_iterable", None)):
        return None
    candidates: list[Any] = [loader]
    if not loader.num_workers:  # workers advance their copies of the data set, and not the data set itself
        candidates.append(loader.dataset)
    for candidate in candidates:
        if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict"):
            return candidate
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    """Whether a Hugging Face stream shuffles. Its state dict leaves the buffer out, and would lose those samples."""
    if type(stage).__name__ == "BufferShuffledExamplesIterable":
        return True
    inner_stages = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return any(_has_shuffle_buffer(inner) for inner in inner_stages)


def _row_count(batch: Any) -> int:
    """The length of a batch's first tensor, or else of its first entry if it is a dict, or else of the batch."""
    for _, leaf in tree.leaves(batch):
        if isinstance(leaf, Tensor) and leaf.dim() > 0:
            return len(leaf)
    if isinstance(batch, dict):
        return len(next(iter(batch.values())))
    return len(batch)
