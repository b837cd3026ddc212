"""`all_reduce(sync_grads=True)`: a sum or mean over the ranks that autograd can differentiate.

Each rank's loss depends on every rank's input, so an input's gradient is the sum of all ranks' gradients for the
result. The values are those of one process, and so a batch of repeats adds nothing to them.
"""

from typing import Any

import torch
from torch import Tensor

from fabric._comm.collectives.gradients import Collective, SumOverRanks
from fabric._comm.collectives.reduce_and_broadcast import (
    Leaves,
    accumulation_dtype,
    keeps_dtype,
    reduce_flats,
)
from fabric._comm.transports.base import Transport
from fabric._core.tensors.flat import flatten, unflatten
from fabric.errors import ConfigError


def all_reduce(
    transport: Transport, leaves: Leaves, op: str, counts: bool, is_repeat: bool, sum_gradient: Collective
) -> Any:
    """The data with every leaf replaced by a new tensor.

    A tensor partner that does not count still gets the gradient, as its first partner does. A repeat gets zeros.
    """
    if op not in ("sum", "mean"):
        raise ConfigError(
            f"all_reduce cannot differentiate reduce_op={op!r}. With sync_grads=True, use 'sum' or 'mean', or reduce "
            "the result of fabric.gather() yourself."
        )
    indices_by_dtype = leaves.layout.indices_by_dtype
    groups = [[leaves.tensors[index] for index in indices] for indices in indices_by_dtype]
    if not groups:
        return leaves.data
    flats = [flatten(group).to(accumulation_dtype(group[0].dtype, op)) for group in groups]
    if is_repeat:  # it stays in the graph, since this rank's parameters take part in the backward pass
        flats = [flat * 0 for flat in flats]
    one = flats[0].new_full((1,), not is_repeat, dtype=torch.int64)
    *totals, ranks = reduce_flats(transport, leaves, [*(flat.detach().clone() for flat in flats), one], "sum", counts)

    results: dict[int, Tensor] = {}
    for indices, group, flat, total in zip(indices_by_dtype, groups, flats, totals, strict=True):
        result = flat if transport.size == 1 else SumOverRanks.apply(flat, lambda _, total=total: total, sum_gradient)
        if op == "mean":
            result = result / ranks.to(result.device).clamp(min=1)
        if keeps_dtype(group[0].dtype, op):
            result = result.to(group[0].dtype)
        # Copies, since autograd allows no in-place change of these views.
        results.update(zip(indices, map(torch.clone, unflatten(result, group)), strict=True))
    return leaves.replaced(results)
