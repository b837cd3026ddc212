"""Reading an `IterableDataset`, or stream, which has no indices.

A stream is either read by each rank for itself, or split: every rank reads all of it and keeps every N-th batch. It
resumes through the `state_dict` of the loader or the data set if there is one, and otherwise by replay: the epoch is
read again up to the position. Both splitting and replay need the stream to be repeatable, so it never draws from the
loop's random state, and its workers are seeded anew for each pass.

Ranks that read for themselves draw the same random numbers for their first batch, and their own from then on. So they
agree on a shuffle that a stream makes before it splits itself, a stream that does not split itself shows in its first
batch, and augmentations differ by rank.

The position counts the samples that all ranks have consumed, as if every batch were full.
"""

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from fabric._core.process.private_random import PrivateRandom
from fabric._core.process.seeds import seeds_workers
from fabric._core.tensors import tree
from fabric._data.reading import fetching, workers
from fabric._data.reading.fetching import cpu_as_default_device
from fabric._data.reading.position import Order
from fabric._data.reading.same_samples import Field, are_same_samples, fields
from fabric._data.reading.source import Item, Reading, Source, UnevenStep, copy_loader
from fabric._data.streams.first_batch_check import StreamCheck
from fabric._data.streams.persistent_workers import Counted, PersistentWorkers, StreamCollate
from fabric.errors import CheckpointError, ConfigError
from fabric.strategies import Strategy

_END = object()


@dataclass
class _Pass:
    """How one pass reads the stream."""

    order: Order
    loader: Any
    own_draws: bool
    """False in an epoch that was saved by a version in which the ranks drew alike throughout."""
    workers: PersistentWorkers | None = None
    first_batch: list[Field] | None = None
    """With persistent workers, how the epoch began. New workers must begin it in the same way."""


class StreamSource(Source):
    """The source for an `IterableDataset`."""

    def __init__(
        self, loader: DataLoader[Any], rank: int, ranks: int, seed: int, index: int, split: bool, exact: bool | None
    ) -> None:
        super().__init__(loader, rank, ranks, seed, index)
        self.per_rank = not split
        self._exact = exact
        self.check: StreamCheck | None = None
        """What compares this rank's first batches with the others'."""
        self._worker_init_fn = loader.worker_init_fn
        self._workers: list[PersistentWorkers] = []
        """With `persistent_workers`. There is more than one only if passes have overlapped."""
        self._batch_size = loader.batch_size or 1
        self._stateful = _find_stateful(self.loader)
        """The loader or data set whose `state_dict` holds the position, or None if the stream is replayed."""
        self.can_read_ahead &= self._stateful is None
        self._last_reading: object = None
        self._ended = False
        """Whether the stream has run out. Its own state may not show that, since many streams rewind at their end."""
        if self._stateful is loader.dataset and loader.batch_size:
            self._collate = loader.collate_fn
            self.loader.collate_fn = self._collate_and_detect_end

    def compare_ranks(self, strategy: Strategy, split: bool) -> None:
        """Have the ranks' first batches compared, unless each may read whatever it likes."""
        name, is_split = type(self.loader.dataset).__name__, not self.per_rank
        must_differ = split and not is_split and strategy.data_world_size > 1
        has_partners = strategy.data_world_size < strategy.comm.size
        if strategy.comm.size == 1 or not (must_differ or is_split or has_partners):
            return
        store = strategy.comm.watchdog.part_of_store(f"streams/{name}/{is_split}/{must_differ}")
        if store is not None:
            self.check = StreamCheck(store, strategy.comm, strategy.data_rank, name, is_split, must_differ)
        elif must_differ:
            raise ConfigError(
                f"Under {strategy.name}, fabric cannot see whether the stream {name} splits itself. Pass "
                "split_stream=True to give each rank every N-th batch, or use_distributed_sampler=False if it does."
            )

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
    def read(self, order: Order, position: int, saved: dict[str, Any], is_evaluation: Callable[[], bool]) -> Reading:
        is_resumed = "seed" in saved  # only a loaded state has the loader's own keys
        run = self._begin(order, saved if position else {}, is_resumed)
        # The state dict of the loader does not cover a copy of it.
        stateful = None if self._stateful is self.loader and run.loader is not self.loader else self._stateful
        this_reading = self._last_reading = object()

        def state() -> dict[str, Any]:
            stream_state = None
            # If a later pass, even a peek, has changed the stream's own state, this pass can only be replayed.
            if stateful is not None and self._last_reading is this_reading:
                stream_state = copy.deepcopy(stateful.state_dict())
            return {
                "stream": stream_state,
                "ended": stream_state is not None and self._ended,
                "own_draws": run.own_draws,
                "persistent_workers": run.workers is not None,
                "first_batch": run.first_batch and [list(field) for field in run.first_batch],
                **self._settings(),
            }

        self._ended = bool(position and saved["ended"])
        samples_per_batch = self._batch_size * self.ranks if self.per_rank else self._batch_size
        consumed_batches = position // samples_per_batch
        if self._ended:
            batches: Iterator[Any] = iter(())
        elif position and saved["stream"] is not None and stateful is not None:
            stateful.load_state_dict(copy.deepcopy(saved["stream"]))
            batches = self._batches(run, consumed_batches, replayed=0)
        else:
            if is_resumed and order.epoch and run.workers in self._workers and run.first_batch is None:
                next(self._batches(run, 0, replayed=0), None)  # if its workers remember this, the pass begins otherwise
            batches = self._batches(run, 0, replayed=consumed_batches)
        return self._shard(batches, order, position, samples_per_batch), state

    def _begin(self, order: Order, saved: dict[str, Any], is_resumed: bool) -> _Pass:
        """Choose the workers of a pass."""
        run = _Pass(order, self.loader, own_draws=not saved or saved.get("own_draws", False))
        # Persistent workers are seeded in another way, so the rest of an epoch is read as its beginning was.
        persists = saved.get("persistent_workers", False) if saved else self.loader.persistent_workers
        if persists != self.loader.persistent_workers:
            if self._stateful is not self.loader:
                run.loader = copy_loader(self.loader, persistent_workers=False, worker_init_fn=self._worker_init_fn)
                run.workers = PersistentWorkers(run.loader, self._worker_init_fn) if persists else None
            return run
        if not persists:
            return run
        if is_resumed:
            self._workers = []
        run.workers = next((idle for idle in self._workers if not idle.is_busy), None)
        if run.workers is None:
            run.workers = PersistentWorkers(
                copy_loader(self.loader) if self._workers else self.loader, self._worker_init_fn
            )
            self._workers.append(run.workers)
        run.loader = run.workers.loader
        if is_resumed and saved.get("first_batch"):
            run.first_batch = [Field(*field) for field in saved["first_batch"]]
        return run

    def _shard(
        self, batches: Iterator[Any], order: Order, position: int, samples_per_batch: int
    ) -> Generator[Item, None, None]:
        """This rank's batches. If the last step has none for it, it repeats another rank's."""
        rank = 0 if self.per_rank else self.rank
        ranks = 1 if self.per_rank else self.ranks
        step = list(itertools.islice(batches, ranks))
        if self.check is not None:
            first_batches = [_without_count(batch) for batch in step]
            place = (*order.seed_parts, position, 0 if self.per_rank else self.seed)
            self.check.compare(place, first_batches, bool(self.loader.batch_size))
        while step:
            position += samples_per_batch * len(step)
            if len(step) < ranks:
                self._ended = True
            uneven = self._uneven_step(step) if ranks > 1 else None
            if rank < len(step):
                yield _without_count(step[rank]), position, uneven
            elif not self._exact:
                yield _without_count(step[-1]), position, uneven
            step = list(itertools.islice(batches, ranks))

    def _uneven_step(self, step: list[Any]) -> UnevenStep | None:
        sizes = [self._sample_count(batch) for batch in step]
        if len(step) == self.ranks and len(set(sizes)) == 1:
            return None
        padding = 0 if self.rank < len(step) else sizes[-1]
        if self._exact is False:
            return UnevenStep((), padding)
        missing = self.ranks - len(step)
        return UnevenStep((*sizes, *[0] * missing), padding, has_repeats=missing > 0 and not self._exact)

    def _sample_count(self, batch: Any) -> int:
        if isinstance(batch, Counted):
            return batch.samples
        return min(_row_count(batch), self._batch_size) if self.loader.batch_size else 1

    def _batches(self, run: _Pass, first_number: int, replayed: int) -> Iterator[Any]:
        """The stream's batches, read on private random state.

        `first_number` is the place in the epoch of the first one that is read. The first `replayed` are dropped.
        """
        own_rank = self.rank if self.per_rank and run.own_draws else 0
        seed_rank = self.rank if self.per_rank and seeds_workers() else 0
        seed = self.seed_for("workers", *run.order.seed_parts, seed_rank)
        run.loader.generator.manual_seed(seed)
        # A subclass with an `__iter__` of its own may look into the batches, so those are not wrapped.
        has_torchs_iterator = type(run.loader).__iter__.__module__.startswith(("torch.", "torchdata."))
        counts = not self.per_rank and self.ranks > 1 and bool(run.loader.batch_size) and has_torchs_iterator
        batches = _iterate(run.loader, StreamCollate(run.loader.collate_fn, counts, own_rank))
        if run.workers is not None:
            batches = self._from_persistent_workers(batches, run, seed, is_at_start=first_number == 0)
        if run.loader.num_workers:
            return itertools.islice(batches, replayed, None)
        return self._on_private_random(batches, run.order, own_rank, first_number, replayed)

    def _from_persistent_workers(
        self, batches: Iterator[Any], run: _Pass, seed: int, is_at_start: bool
    ) -> Iterator[Any]:
        assert run.workers is not None
        run.loader.generator.manual_seed(self.seed_for("persistent workers"))  # in whichever epoch they start
        run.workers.prepare(seed, run.order.epoch, self.seed_for("data", run.order.epoch))
        run.workers.is_busy = True
        try:
            if is_at_start and (batch := next(batches, _END)) is not _END:
                found = fields([_without_count(batch)], bool(run.loader.batch_size))
                if run.first_batch is not None and not are_same_samples(run.first_batch, found, distinct_rows=2):
                    raise CheckpointError(
                        f"{type(run.loader.dataset).__name__} cannot resume in epoch {run.order.epoch}: its batches "
                        "depend on what its persistent workers have read before, which no checkpoint holds. Derive "
                        "that from the epoch in a set_epoch method. Or, to go on with fresh copies of the stream, "
                        "pass persistent_workers=False."
                    )
                run.first_batch = found
                yield batch
            yield from batches
        finally:
            run.workers.is_busy = False

    def _on_private_random(
        self, batches: Iterator[Any], order: Order, own_rank: int, first_number: int, replayed: int
    ) -> Iterator[Any]:
        parts: tuple[int | str, ...] = order.seed_parts
        private_random = PrivateRandom(self.seed_for("stream", *parts))
        for number in itertools.count(first_number):
            if own_rank and number == max(first_number, 1):
                parts = (*parts, "rank", own_rank)
                private_random = PrivateRandom(self.seed_for("stream", *parts))
            if self._stateful is not None:  # it may resume at any batch without replay, so each batch has its own seed
                private_random.restart(self.seed_for("stream", *parts, number))
            elif number == 1 and replayed > 1:  # nothing else runs during a replay, so the state is swapped only once
                batches, replayed = itertools.islice(batches, replayed - 1, None), 0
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

    def check_can_resume(self, saved: dict[str, Any]) -> None:
        """Raise if this stream cannot continue from a state that was saved within an epoch."""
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


def _iterate(loader: DataLoader[Any], collate: StreamCollate) -> Iterator[Any]:
    """The loader's batches. Its iterator, which may draw random numbers as it starts, is made for the first one."""
    users_collate, loader.collate_fn = loader.collate_fn, collate  # an iterator keeps the one that it starts with
    try:
        batches = workers.iterate(loader) if loader.num_workers else _iterate_in_this_process(loader)
        first = list(itertools.islice(batches, 1))
    finally:
        loader.collate_fn = users_collate
    if first:
        yield first.pop()
        yield from batches


def _iterate_in_this_process(loader: DataLoader[Any]) -> Iterator[Any]:
    if not fetching.only_fetches_and_collates(loader):
        return fetching.iterate(loader)
    stream: Any = loader.dataset
    with cpu_as_default_device():
        samples = iter(stream)
    return map(loader.collate_fn, _cut_stream(samples, loader.batch_size or 1, loader.drop_last))


def _cut_stream(samples: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """As in torch, a stream that has ended is not asked again, since it may rewind."""
    while len(batch := list(map(next, itertools.repeat(samples, size)))) == size:  # `samples` may lack `__iter__`
        yield batch
    if batch and not drop_last:
        yield batch


def _without_count(batch: Any) -> Any:
    return batch.batch if type(batch) is Counted else batch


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
