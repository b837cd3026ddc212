"""Starting a loader's worker processes, and what happens inside them."""

import functools
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info
from typing_extensions import override

from fabric._core.process.seeds import seed_host
from fabric._core.tensors import torch_private
from fabric._data.reading import fetching
from fabric._data.reading.augmentation import held_generators
from fabric._data.reading.nested import nested_objects
from fabric._data.reading.set_epoch import call_set_epoch_seeded
from fabric._data.reading.source import Source
from fabric._launch.supervise.loader_workers import outlive_stop_signals
from fabric._launch.supervise.stop_signals import STOP_SIGNALS

_open_passes: weakref.WeakKeyDictionary[DataLoader[Any], object] = weakref.WeakKeyDictionary()
"""For each loader, the pass that its persistent workers serve."""


def with_seeds(seeded: Iterator[tuple[Any, int]], is_batched: bool, source: Source, epoch: int) -> Iterator[Any]:
    """What the loader gets from its sampler, for these pairs of indices and seed. It does not keep `source` alive."""
    epoch_and_seed = None
    if source.epoch_link is not None and source.loader.persistent_workers:  # their copies need a call of `set_epoch`
        epoch_and_seed = (epoch, source.seed_for("data", epoch))
    seeds_held = source.ranks > 1
    return (
        _SeededIndices(indices if is_batched else [indices], (indices, seed, epoch_and_seed, seeds_held))
        for indices, seed in seeded
    )


class _SeededIndices(list[Any]):
    """A batch's indices, which seed the worker process that unpickles them.

    So a batch's random augmentation does not depend on which worker fetches it, and the data set needs no wrapper.
    """

    def __init__(self, indices: Any, arguments: tuple[Any, ...]) -> None:
        super().__init__(indices)
        self._arguments = arguments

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
    if not isinstance(loader.worker_init_fn, WorkerInit):
        loader.worker_init_fn = WorkerInit(loader.worker_init_fn)
    signals = STOP_SIGNALS if hasattr(signal, "sigtimedwait") else ()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        return fetching.iterate(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def iterate_alone(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iterate`, with new workers if another pass is using the persistent ones. torch would take them away."""
    is_finalizing = sys.is_finalizing  # a pass that is still open at exit is closed after modules are gone
    if loader in _open_passes:
        torch_private.forget_persistent_workers(loader)
    this_pass = _open_passes[loader] = object()
    try:
        yield from iterate(loader)
    finally:
        if not is_finalizing() and _open_passes.get(loader) is this_pass:
            del _open_passes[loader]
