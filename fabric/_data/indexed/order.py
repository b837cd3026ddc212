"""The global order of a pass, which every rank makes for itself.

Invariant: an order depends only on a seed and an epoch. It does not depend on the rank, on what the loop draws or on
earlier passes, and making it leaves the loop's random state unchanged. A sampler may be endless, so it is read in
chunks. This file runs torch's own samplers, and `custom_samplers.py` all others.
"""

import copy
import itertools
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from fabric._data.reading.fetching import cpu_as_default_device

Chunks = Generator[list[Any], None, None]
"""A sampler's items, a few thousand at a time. There is at least one chunk, which may be empty."""

CHUNK_SIZE = 4096
TORCH_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def chunks_of_torch_sampler(sampler: Any, seed: int) -> Chunks:
    """These samplers draw only from their `generator`, so a copy with a new one needs no private global state."""
    sampler = copy.copy(sampler)
    sampler.generator = torch.Generator().manual_seed(seed)
    for name in ("weights", "indices"):
        if isinstance(getattr(sampler, name, None), Tensor):
            setattr(sampler, name, getattr(sampler, name).cpu())
    items = iter(sampler)
    while True:
        with cpu_as_default_device():
            chunk = list(itertools.islice(items, CHUNK_SIZE))
        yield chunk
        if len(chunk) < CHUNK_SIZE:
            return
