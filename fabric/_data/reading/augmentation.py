"""Giving a map-style data set random numbers of this rank's own, when it is read without workers.

Each batch is read with the seed that a worker would get for it. The loop's generators are put back afterwards, so that
Python's and NumPy's still agree between ranks, whatever the data set has drawn.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from fabric._core.process.private_random import GENERATORS, PrivateRandom
from fabric._core.process.seeds import GLOBAL_NAMES
from fabric._data.reading.nested import nested_objects
from fabric._parallel.randomness.rank_random import RankRandom

_END = object()


class Augmentations:
    """The random numbers of one pass."""

    def __init__(self, dataset: Any, rank_random: RankRandom) -> None:
        self._rank_random = rank_random
        self._held = held_generators(dataset)
        self._private = PrivateRandom(None, self._held)
        self._is_reading = False

    def around(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The loader's batches, read without a trace in the generators."""
        while True:
            self._is_reading = self._needs_own_numbers()
            with self._private if self._is_reading else nullcontext():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def _needs_own_numbers(self) -> bool:
        """False if the ranks' generators differ already, or if another thread may be drawing from them."""
        rank_random = self._rank_random
        is_left_alone = not self._held and len(rank_random.left_alone()) == len(GLOBAL_NAMES)
        is_other_thread = threading.get_ident() != rank_random.thread
        return not (is_left_alone or is_other_thread or rank_random.generators.accelerator.ranks_are_threads)

    def with_seeds(self, seeded: Iterator[tuple[Any, int]]) -> Iterator[Any]:
        """What the loader gets from its sampler. The generators are seeded as it takes each batch's indices."""
        for indices, seed in seeded:
            if self._is_reading:
                self._private.seed(seed)
            yield indices


def held_generators(dataset: Any) -> list[Any]:
    """The CPU generators among the attributes of a data set, of the data sets in it, and of their transforms."""
    holders = nested_objects(dataset)
    seen = set(map(id, holders))
    generators = []
    for holder in holders:  # which grows
        for name, value in vars(holder).items():
            is_transform = "transform" in str(name) or "aug" in str(name)
            for item in value if is_transform and isinstance(value, list | tuple) else [value]:
                if id(item) in seen:
                    continue
                if _can_be_seeded(item):
                    generators.append(item)
                    seen.add(id(item))
                elif is_transform and hasattr(item, "__dict__"):
                    holders.append(item)
                    seen.add(id(item))
    return generators


def _can_be_seeded(value: Any) -> bool:
    if isinstance(value, torch.Generator):
        return value.device.type == "cpu"
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)
