"""The random state of Python, NumPy and torch: seeding it, saving it, and drawing without disturbing it."""

import hashlib
import math
import os
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fabric._core import random_memory
from fabric._core.log import logger
from fabric.errors import ConfigError

# Lightning's names, because scripts and libraries read them.
_SEED, _SEED_WORKERS = "PL_GLOBAL_SEED", "PL_SEED_WORKERS"
GLOBAL_NAMES = ("python", "numpy", "torch")
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def seed_everything(seed: int | None = None, workers: bool | None = False, verbose: bool = True) -> int:
    """Seed Python, NumPy and torch, on every device, in this process and in ranks that it launches.

    Give all ranks the same seed. They still draw their own dropout masks, noise and augmentations.

    Args:
        seed: From 0 to 2**32 - 1. By default `PL_GLOBAL_SEED` from the environment, or 0.
        workers: Give the loader workers of an `IterableDataset` seeds that differ by rank from its first batch on,
            rather than from its second. The workers of a map-style data set always get such seeds.
        verbose: Log which seed is used, if none was given.

    Returns:
        The seed.

    Example:
        `seed_everything(42)`, before the model is built.
    """
    given: Any = os.environ.get(_SEED, 0) if seed is None else seed
    if isinstance(given, torch.Tensor | np.ndarray) and math.prod(given.shape) == 1:  # as a collective returns it
        given = given.item()
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if not str(given).strip().isdecimal() or int(given) >= 2**32:
        raise ConfigError(f"seed={given!r} is not valid. Give a whole number from 0 to {2**32 - 1}.")
    if verbose and seed is None:
        logger.info("no seed was given, so the seed is %s", given)
    seed = int(given)
    os.environ.update({_SEED: str(seed), _SEED_WORKERS: str(int(bool(workers)))})
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if (xla := sys.modules.get("torch_xla")) and xla._XLAC._xla_runtime_is_initialized():
        xla.manual_seed(seed)  # a runtime that starts later follows torch's seed
    return seed


def seed_again() -> None:
    """Repeat the last `seed_everything` of this process, or of the one that started it."""
    if _SEED in os.environ:
        seed_everything(workers=seeds_workers(), verbose=False)


def seeds_workers() -> bool:
    """Whether `seed_everything(workers=True)` is in force."""
    return os.environ.get(_SEED_WORKERS) == "1"


def state_for_ranks() -> dict[str, Any] | None:
    """The random state with which launched ranks begin: this process's, if `seed_everything` has been called."""
    return host_state() if _SEED in os.environ else None


def begin_rank(state: dict[str, Any] | None) -> None:
    """In a launched rank, take over what `state_for_ranks` returned. The devices get the same seed as the CPU."""
    if state is not None:
        torch.manual_seed(torch.Generator().set_state(state["torch"]).initial_seed())
        set_host_state(state)


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int, others: Sequence[Any] = ()) -> None:
    """Seed the three global generators of the CPU and `others`, as `PrivateRandom` does, and no device's."""
    for number, source in enumerate((*_GLOBAL, *others)):
        _seeder(source)(seed + number)


def checksums() -> dict[str, int]:
    """Numbers by which ranks can tell whether Python's and NumPy's global generators agree."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


def host_state() -> dict[str, Any]:
    """The state of the three global generators, in types that a weights-only load accepts."""
    name, keys, *rest = _getter(np.random)()
    return {"python": random.getstate(), "numpy": (name, keys.tolist(), *rest), "torch": torch.get_rng_state()}


def set_host_state(state: dict[str, Any]) -> None:
    """Restore what `host_state` returned."""
    for source, name in zip(_GLOBAL, GLOBAL_NAMES, strict=True):
        _setter(source)(state[name])


class PrivateRandom:
    """Inside this context the global generators, and `others`, draw from a separate random sequence.

    Entering it again continues that sequence, unless `restart` has been called. Leaving it restores the generators, so
    other code sees no change.
    """

    def __init__(self, seed: int | None, others: Sequence[Any] = ()) -> None:
        """Without a `seed`, each entry leaves the generators as they are until `seed` is called."""
        self._seed = seed
        self._others = others
        self._is_continued = seed is not None
        self._find_sources()

    def _find_sources(self) -> None:
        self._numpy = random_memory.of_numpy()
        sources: list[Any] = [random_memory.of_python() or random, self._numpy or np.random]
        sources += [torch.default_generator, *self._others]
        self._getters = [_getter(source) for source in sources]
        self._setters = [_setter(source) for source in sources]
        self._seeders = [_seeder(source) for source in sources]
        self._private_states: list[Any] = []

    def restart(self, seed: int) -> None:
        """From now on, each entry begins at the start of this seed's sequence."""
        self._seed, self._private_states, self._is_continued = seed, [], False

    def __enter__(self) -> None:
        self._lock = _locks.get(pid := os.getpid()) or _locks.setdefault(pid, threading.RLock())
        self._lock.acquire()
        if random_memory.of_numpy() is not self._numpy:  # the program has called np.random.set_bit_generator
            self._find_sources()
        self._outer_states = [get_state() for get_state in self._getters]
        if self._private_states:
            for set_state, state in zip(self._setters, self._private_states, strict=False):
                set_state(state)
        elif self._seed is not None:
            self.seed(self._seed)

    def seed(self, seed: int) -> None:
        """Inside the context, go to the start of this seed's sequence."""
        for number, set_seed in enumerate(self._seeders):
            set_seed(seed + number)

    def __exit__(self, *_: object) -> None:
        if self._is_continued:
            self._private_states = [get_state() for get_state in self._getters]
        for set_state, state in zip(self._setters, self._outer_states, strict=False):
            set_state(state)
        self._lock.release()


# XLA's ranks may be threads, which share the global generators. A forked child must not inherit a lock that is held.
_locks: dict[int, Any] = {}
_GLOBAL: tuple[Any, ...] = (random, np.random, torch.default_generator)


def _getter(source: Any) -> Callable[[], Any]:
    if isinstance(source, np.random.Generator):
        return lambda: source.bit_generator.state
    return source.getstate if hasattr(source, "getstate") else source.get_state


def _setter(source: Any) -> Callable[[Any], Any]:
    if isinstance(source, np.random.Generator):
        return lambda state: setattr(source.bit_generator, "state", state)
    return source.setstate if hasattr(source, "setstate") else source.set_state


def _seeder(source: Any) -> Callable[[int], Any]:
    if isinstance(source, np.random.Generator):
        return lambda seed: _setter(source)(type(source.bit_generator)(seed).state)
    if isinstance(source, torch.Generator):
        return source.manual_seed
    return lambda seed: source.seed(seed % 2**32)
