"""Starting torch's iterator over a loader, and what happens inside its worker processes."""

import functools
import inspect
import itertools
import signal
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, get_worker_info
from typing_extensions import override

from fabric._core import torch_private
from fabric._core.seeds import seed_host
from fabric._data.augmentation import held_generators
from fabric._data.default_device import cpu_as_default_device, has_default_device
from fabric._data.nested import call_set_epoch_seeded, nested_objects
from fabric._launch.signals import STOP_SIGNALS, outlive_stop_signals


class SeededIndices(list[Any]):
    """A batch's indices, which seed the worker process that unpickles them.

    So a batch's random augmentation does not depend on which worker fetches it, and the data set needs no wrapper.
    """

    def __init__(
        self, indices: Any, batched: bool, seed: int, epoch_and_seed: tuple[int, int] | None, seeds_held: bool
    ) -> None:
        """`epoch_and_seed` is for persistent workers, whose copy of the data set needs a call of `set_epoch`.

        With `seeds_held`, the generators that the data set holds are seeded too.
        """
        super().__init__(indices)
        self._arguments = (indices if batched else indices[0], seed, epoch_and_seed, seeds_held)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickle_indices, self._arguments


def _unpickle_indices(indices: Any, seed: int, epoch_and_seed: tuple[int, int] | None, seeds_held: bool) -> Any:
    if get_worker_info() is not None:
        if epoch_and_seed is not None:
            _set_worker_epoch(*epoch_and_seed)
        seed_host(seed, _generators_of_worker() if seeds_held else ())
    return indices


@functools.cache
def _generators_of_worker() -> list[Any]:
    return held_generators(getattr(get_worker_info(), "dataset", None))


@functools.lru_cache(maxsize=1)  # so that it runs only when the epoch changes
def _set_worker_epoch(epoch: int, seed: int) -> None:
    call_set_epoch_seeded(nested_objects(getattr(get_worker_info(), "dataset", None)), epoch, seed)


class WorkerInit:
    """The `worker_init_fn` of a set-up loader. Workers must survive a stop signal, until the last checkpoint."""

    def __init__(self, original: Callable[[int], None] | None) -> None:
        self.original = original

    def __call__(self, worker_id: int) -> None:
        outlive_stop_signals()
        if self.original is not None:
            self.original(worker_id)


def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`. New workers inherit blocked stop signals, so that none kills them before `WorkerInit` has run."""
    if _only_fetches_and_collates(loader):
        assert loader.batch_sampler is not None
        if isinstance(loader.dataset, IterableDataset):
            return _fetch_from_stream(iter(loader.dataset), loader)
        return map(functools.partial(_fetch_batch, loader.dataset, loader.collate_fn), loader.batch_sampler)
    if not loader.num_workers:
        return _iterate_from_cpu(loader)
    if not isinstance(loader.worker_init_fn, WorkerInit):
        loader.worker_init_fn = WorkerInit(loader.worker_init_fn)
    signals = STOP_SIGNALS if hasattr(signal, "sigtimedwait") else ()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        return _iterate_from_cpu(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _only_fetches_and_collates(loader: DataLoader[Any]) -> bool:
    """Whether torch's iterator would do no more than `_fetch_batch` or `_fetch_from_stream`.

    It would also label each batch for the profiler, even while that is off, which costs about 4% of a tiny step.
    """
    return (
        type(loader) is DataLoader
        and loader.batch_sampler is not None
        and not (loader.num_workers or loader.pin_memory)
        and not isinstance(loader.dataset, IterDataPipe | MapDataPipe)
        and not torch_private.is_profiling()
    )


def _fetch_batch(dataset: Any, collate: Callable[[Any], Any], indices: list[Any]) -> Any:
    if getattr(dataset, "__getitems__", None):
        return collate(dataset.__getitems__(indices))
    return collate([dataset[index] for index in indices])


def _fetch_from_stream(samples: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
    size, collate = loader.batch_size or 1, loader.collate_fn
    take = map(next, itertools.repeat(samples))  # torch asks no more of it than `__next__`
    while len(batch := list(itertools.islice(take, size))) == size:
        yield collate(batch)
    if batch and not loader.drop_last:
        yield collate(batch)


def _iterate_from_cpu(loader: DataLoader[Any]) -> Iterator[Any]:
    """Create the iterator with the CPU as default device.

    torch draws the workers' seed from the loader's CPU generator into a tensor on the default device. And forked
    workers inherit the default device, which they cannot use.
    """
    with cpu_as_default_device():
        batches = iter(loader)
    if not (inspect.isgenerator(batches) and has_default_device()):
        return batches
    # A subclass whose __iter__ is a generator creates torch's iterator only for its first batch.
    with cpu_as_default_device():
        first = list(itertools.islice(batches, 1))
    return itertools.chain(first, batches)
