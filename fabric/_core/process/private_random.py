"""Running a sampler or a data set on random numbers of its own, which leave no trace in the loop's."""

import os
import random
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fabric._core.process.seeds import GLOBAL_GENERATORS, seed_host

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

# XLA's ranks may be threads, which share the global generators. A forked child must not inherit a lock that is held.
_locks: dict[int, Any] = {}


class PrivateRandom:
    """Inside this context the global generators, and `others`, draw from a separate random sequence.

    Entering it again continues that sequence, unless `restart` has been called. Leaving it restores the generators, so
    other code sees no change.
    """

    def __init__(self, seed: int | None, others: Sequence[Any] = ()) -> None:
        """Without a `seed`, the numbers are arbitrary until `seed` is called, and no entry continues the last."""
        self._seed = seed
        self._others = others
        self._is_continued = seed is not None
        self._private_states: list[Any] = []
        # Found once, since a stream enters this context for each batch.
        generators = (*GLOBAL_GENERATORS, *others)
        self._outer_getters, self._setters = zip(*map(_getter_and_setter, generators), strict=True)
        self._private_getters = [getter for getter, _ in map(_getter_and_setter, generators)]

    def restart(self, seed: int) -> None:
        """From now on, each entry begins at the start of this seed's sequence."""
        self._seed, self._private_states, self._is_continued = seed, [], False

    def seed(self, seed: int) -> None:
        """Inside the context, go to the start of this seed's sequence."""
        seed_host(seed, self._others)

    def __enter__(self) -> None:
        self._lock = _locks.get(pid := os.getpid()) or _locks.setdefault(pid, threading.RLock())
        self._lock.acquire()
        self._outer_states = [get() for get in self._outer_getters]
        if self._private_states:
            self._restore(self._private_states)
        elif self._seed is not None:
            self.seed(self._seed)

    def __exit__(self, *_: object) -> None:
        if self._is_continued:
            self._private_states = [get() for get in self._private_getters]
        self._restore(self._outer_states)
        self._lock.release()

    def _restore(self, states: list[Any]) -> None:
        for set_state, state in zip(self._setters, states, strict=True):
            set_state(state)


def _getter_and_setter(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that read and replace a generator's state."""
    if generator is np.random:
        return _NumpyStateReader().read, np.random.set_state
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


class _NumpyStateReader:
    """Reads NumPy's global state again and again, and knows it from its next 32 bits if nothing has drawn since.

    `np.random.get_state` takes twice as long as torch's loader does for a small batch, and most code never draws.
    """

    def __init__(self) -> None:
        self._state: Any = None
        self._next_output: int | None = None
        """What the generator gives first in that state. None if a change of state might not change that."""

    def read(self) -> Any:
        """The present state. This may draw a number, so the caller must set a state afterwards."""
        bits = np.random.get_bit_generator() if hasattr(np.random, "get_bit_generator") else None  # NumPy 1.24
        if not isinstance(bits, np.random.MT19937):
            return np.random.get_state(legacy=False)
        output = None if self._next_output is None else bits.random_raw()
        if output is not None and output == self._next_output:
            return self._state
        self._state = np.random.get_state(legacy=False)
        self._state["state"]["key"] = self._state["state"]["key"].tolist()  # NumPy restores a list ten times as fast
        if output is None:
            output = bits.random_raw()
        else:
            self._state["state"]["pos"] -= 1  # undoes the draw above
        self._next_output = None if self._state["has_gauss"] else output  # a spare normal number is used without a draw
        return self._state
