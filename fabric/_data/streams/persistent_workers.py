"""What runs beside a stream, in the process that reads it.

A persistent worker keeps its copy of the data set, as in torch. But it would also keep its random state and its epoch,
so that a pass would depend on all earlier ones, and a resumed run could not repeat it. So it takes both anew for each
pass.
"""

import multiprocessing
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from fabric._core.process.seeds import derive, seed_host
from fabric._core.tensors import torch_private
from fabric._data.reading.nested import nested_objects
from fabric._data.reading.set_epoch import call_set_epoch_seeded


class Counted(NamedTuple):
    """A batch with its number of samples, which its shapes do not show if it is packed, or has time first."""

    batch: Any
    samples: int


class StreamCollate:
    """Takes the place of the loader's `collate_fn` for one iterator."""

    def __init__(self, collate: Callable[[Any], Any], counts: bool, rank: int) -> None:
        """If `counts`, batches are `Counted`. Unless `rank` is 0, a worker draws by rank after its first batch."""
        self._collate, self._counts, self._rank = collate, counts, rank
        self._seed: int | None = None

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if self._rank and get_worker_info() is not None and torch.initial_seed() != self._seed:  # a pass has begun
            seed_host(derive(_draw_from_each_generator(), self._rank))
            self._seed = torch.initial_seed()
        return Counted(batch, len(samples)) if self._counts else batch


class PersistentWorkers:
    """The workers of a loader, which serve one pass at a time."""

    def __init__(self, loader: DataLoader[Any], worker_init_fn: Callable[[int], None] | None) -> None:
        """They start with the loader's next iterator. `worker_init_fn` is the user's."""
        self.loader = loader
        self.is_busy = False
        self._start = loader.worker_init_fn = _StartOfPass(worker_init_fn)
        torch_private.forget_persistent_workers(loader)

    def prepare(self, seed: int, epoch: int, epoch_seed: int) -> None:
        """Say what the next pass draws from, and what `set_epoch` gets and draws from."""
        self._start.shared[:] = [seed, epoch, epoch_seed]


def _draw_from_each_generator() -> int:
    return derive(random.getrandbits(62), int(np.random.randint(2**31)), int(torch.randint(2**62, ())))


class _StartOfPass:
    """A `worker_init_fn`. As a later pass starts, all that torch calls in a worker is the data set's `__iter__`."""

    def __init__(self, original: Callable[[int], None] | None) -> None:
        self.original = original
        self.shared: Any = multiprocessing.RawArray("q", 3)

    def __call__(self, worker_id: int) -> None:
        if self.original is not None:
            self.original(worker_id)
        # This differs by worker, and by whatever the user's function has seeded with, such as the rank.
        own = _draw_from_each_generator()
        dataset: Any = getattr(get_worker_info(), "dataset", None)
        kind = type(dataset)
        current_epoch = None

        def begin_pass(stream: Any) -> Any:
            nonlocal current_epoch
            seed, epoch, epoch_seed = self.shared
            if current_epoch not in (None, epoch):  # the first epoch was set before the worker got its copy
                call_set_epoch_seeded(nested_objects(stream), epoch, epoch_seed)
            current_epoch = epoch
            seed_host(derive(seed, own))
            return kind.__iter__(stream)

        # Python looks `__iter__` up on the class. Only this worker's copy gets the subclass.
        subclass = type(kind.__name__, (kind,), {"__iter__": begin_pass, "__slots__": ()})
        object.__setattr__(dataset, "__class__", subclass)
