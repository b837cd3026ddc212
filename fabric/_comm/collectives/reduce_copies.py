"""`all_reduce` of data that cannot be reduced where it lies: numbers, several tensors, or a dtype that is too narrow.

The leaves of one dtype are copied into one flat tensor, so that they take one collective.
"""

from typing import Any

import torch
from torch import Tensor

from fabric._comm.collectives.reduce_and_broadcast import (
    Leaves,
    accumulation_dtype,
    is_resolved,
    is_writable,
    keeps_dtype,
    reduce_flats,
)
from fabric._comm.transports.base import Transport
from fabric._core.tensors import torch_private
from fabric._core.tensors.flat import flatten, unflatten


def all_reduce(transport: Transport, leaves: Leaves, op: str, counts: bool) -> Any:
    """The data with every leaf reduced. A tensor that can hold its result also receives it in place."""
    layout = leaves.layout
    groups = [[leaves.tensors[index] for index in indices] for indices in layout.indices_by_dtype]
    # Metrics are mostly scalars, which stack and unbind at a third of the cost of flatten and unflatten.
    flats = [torch.stack(group) if layout.all_scalars else flatten(group) for group in groups]
    flats = [_cast(flat.detach(), accumulation_dtype(flat.dtype, op)) for flat in flats]
    flats = reduce_flats(transport, leaves, flats, op, counts)

    results: dict[int, Tensor] = {}
    targets, sources = [], []
    for indices, group, flat in zip(layout.indices_by_dtype, groups, flats, strict=True):
        fits = keeps_dtype(group[0].dtype, op)
        if fits:
            flat = _cast(flat, group[0].dtype)
        values = flat.unbind() if layout.all_scalars else unflatten(flat, group)
        for index, value in zip(indices, values, strict=True):
            original = leaves.originals[index]
            if not (fits and is_writable(original)):
                results[index] = value
            elif original is leaves.tensors[index] and is_resolved(original):
                targets.append(original)
                sources.append(value)
            else:
                original.copy_(value)  # a batched copy refuses a conjugate, and on XLA another device
                results[index] = value
    if targets:
        torch_private.foreach_copy_(targets, sources)
    return leaves.replaced(results) if results else leaves.data


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # even a `to` that does nothing takes time
