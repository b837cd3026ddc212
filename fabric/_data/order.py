"""An epoch's global order: the user's sampler, run on randomness that nothing else can touch."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch

from fabric._core.seeds import GENERATORS, PrivateRandom
from fabric._data.layers import layers, tell_epoch

_CHUNK = 4096


def chunks(sampler: Iterable[Any], seed: int, epoch: int) -> Iterator[list[Any]]:
    """The sampler's items for an epoch, a few thousand at a time, for it may be endless."""
    found = [layer for layer in layers(sampler) if not isinstance(layer, torch.utils.data.Dataset)]
    generators = {
        id(value): value for layer in found for value in vars(layer).values() if isinstance(value, GENERATORS)
    }
    private = PrivateRandom(seed, list(generators.values()))
    with _shuffles_undone(found):
        items = None
        while True:
            with private:
                if items is None:
                    tell_epoch(found, epoch)
                    items = iter(sampler)
                # A batch sampler may refill one list again and again.
                chunk = list(itertools.islice(items, 1))
                rest = itertools.islice(items, _CHUNK - 1)
                chunk = [chunk[0][:], *map(list, rest)] if chunk and type(chunk[0]) is list else [*chunk, *rest]
            yield chunk
            if len(chunk) < _CHUNK:
                return


@contextmanager
def _shuffles_undone(found: list[Any]) -> Iterator[None]:
    """A sampler that shuffles its own list in place would make each order depend on all the earlier ones."""
    kinds = (list, np.ndarray, torch.Tensor)
    before = [
        (layer, name, value.clone() if isinstance(value, torch.Tensor) else value.copy())
        for layer in found
        if not type(layer).__module__.startswith("torch")
        for name, value in vars(layer).items()
        if isinstance(value, kinds) and name not in ("data_source", "dataset")
    ]
    try:
        yield
    finally:
        for layer, name, old in before:
            if _is_shuffle(old, getattr(layer, name, None)):
                setattr(layer, name, old)


def _is_shuffle(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, list):
        return list(map(id, old)) != list(map(id, new)) and sorted(map(id, old)) == sorted(map(id, new))
    old, new = (np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values) for values in (old, new))
    return (
        old.dtype.kind in "iu"
        and not np.array_equal(old, new)
        and np.array_equal(np.sort(old, None), np.sort(new, None))
    )


def fingerprint(first_chunk: list[Any], batched: bool) -> list[int]:
    """The first indices of an order, by which another run of the sampler can be told from this one."""
    samples = itertools.chain.from_iterable(first_chunk) if batched else first_chunk
    return [int(index) for index in itertools.islice(samples, 16) if isinstance(index, Integral)]
