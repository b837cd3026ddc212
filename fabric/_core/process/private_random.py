"""Running a sampler or a data set on random numbers of its own, which leave no trace in the loop's."""

import os
import random
import threading
from collections.abc import Sequence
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
        """Without a `seed`, each entry leaves the generators as they are until `seed` is called."""
        self._seed = seed
        self._others = others
        self._generators = (*GLOBAL_GENERATORS, *others)
        self._is_continued = seed is not None
        self._private_states: list[Any] = []

    def restart(self, seed: int) -> None:
        """From now on, each entry begins at the start of this seed's sequence."""
        self._seed, self._private_states, self._is_continued = seed, [], False

    def seed(self, seed: int) -> None:
        """Inside the context, go to the start of this seed's sequence."""
        seed_host(seed, self._others)

    def __enter__(self) -> None:
        self._lock = _locks.get(pid := os.getpid()) or _locks.setdefault(pid, threading.RLock())
        self._lock.acquire()
        self._outer_states = list(map(_get_state, self._generators))
        if self._private_states:
            self._restore(self._private_states)
        elif self._seed is not None:
            self.seed(self._seed)

    def __exit__(self, *_: object) -> None:
        if self._is_continued:
            self._private_states = list(map(_get_state, self._generators))
        self._restore(self._outer_states)
        self._lock.release()

    def _restore(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":  # NumPy restores a list ten times as fast as an array
            state["state"]["key"] = state["state"]["key"].tolist()
        return state
    return (
        generator.getstate() if generator is random or isinstance(generator, random.Random) else generator.get_state()
    )
