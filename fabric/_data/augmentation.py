"""Giving a map-style data set random numbers of this rank's own, when it is read without workers.

Each batch is read with the seed that a worker would get for it. The loop's generators are put back afterwards, so that
Python's and NumPy's still agree between ranks, whatever the data set has drawn.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from fabric._core.seeds import GENERATORS, PrivateRandom
from fabric._data.nested import nested_objects
from fabric._parallel.rank_random import RankRandom

_END = object()


class Augmentations:
    """The random numbers of one pass."""

    def __init__(self, loader: Any, rank_random: RankRandom) -> None:
        self._rank_random = rank_random
        self._private: PrivateRandom | None = None
        self._is_reading = False
        if rank_random.is_needed and not loader.num_workers and _may_draw(loader):
            self._held = held_generators(loader.dataset)
            self._private = PrivateRandom(None, self._held)

    def around(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The loader's batches, read without a trace in the generators."""
        return batches if self._private is None else self._read(batches, self._private)

    def _read(self, batches: Iterator[Any], private: PrivateRandom) -> Iterator[Any]:
        while True:
            self._is_reading = self._rank_random.separates_augmentations(holds_generators=bool(self._held))
            if self._is_reading:
                with private:
                    batch = next(batches, _END)
            else:
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def begin_batch(self, seed: int) -> None:
        """Called as the loader takes a batch's indices from its sampler."""
        if self._private is not None and self._is_reading:
            self._private.seed(seed)


def _may_draw(loader: Any) -> bool:
    """False if a batch is only indexed and stacked, which is so quick that a swap of the generators would show."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, range)
    return not (is_plain and type(loader) is DataLoader and loader.collate_fn is default_collate)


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
