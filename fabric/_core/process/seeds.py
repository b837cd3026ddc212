"""The random state of Python, NumPy and torch: seeding it, saving it and restoring it."""

import hashlib
import math
import os
import pickle
import random
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fabric._core.process.log import logger
from fabric.errors import ConfigError

# Lightning's names, because scripts and libraries read them.
_SEED, _SEED_WORKERS = "PL_GLOBAL_SEED", "PL_SEED_WORKERS"
GLOBAL_NAMES = ("python", "numpy", "torch")
GLOBAL_GENERATORS: tuple[Any, ...] = (random, np.random, torch.default_generator)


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
    """Seed the three global generators of the CPU and `others`, and no device's."""
    for own_seed, generator in enumerate((*GLOBAL_GENERATORS, *others), seed):
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own_seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        else:
            generator.seed(own_seed % 2**32)


def checksums() -> dict[str, int]:
    """Numbers by which ranks can tell whether Python's and NumPy's global generators agree."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


def host_state() -> dict[str, Any]:
    """The state of the three global generators, in types that a weights-only load accepts."""
    numpy_state: Any = np.random.get_state()
    name, keys, *rest = numpy_state
    return {"python": random.getstate(), "numpy": (name, keys.tolist(), *rest), "torch": torch.get_rng_state()}


def set_host_state(state: dict[str, Any]) -> None:
    """Restore what `host_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
