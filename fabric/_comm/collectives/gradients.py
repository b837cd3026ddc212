"""Collectives that autograd can differentiate, any number of times.

Each rank's loss depends on every rank's part of a gathered tensor. So a part's gradient is the sum of all ranks'
gradients for it, and once the ranks have averaged their parameters' gradients, those are one process's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

Collective = Callable[[Tensor], Tensor]


class AllGather(torch.autograd.Function):
    """`all_gather(tensor)`, whose backward pass gives this rank the row `own_row` of `sum_gradient(gradient)`."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, all_gather: Collective, sum_gradient: Collective, own_row: int) -> Tensor:
        ctx.sum_gradient, ctx.own_row = sum_gradient, own_row
        return all_gather(tensor)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        # A copy, since a view would keep the other ranks' rows alive in `.grad`.
        return ctx.sum_gradient(gradients[0])[ctx.own_row].clone(), None, None, None


class SumOverRanks(torch.autograd.Function):
    """`sum_over_ranks(tensor)`, whose backward pass is `sum_gradient(gradient)`."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, sum_over_ranks: Collective, sum_gradient: Collective) -> Tensor:
        ctx.sum_gradient = sum_gradient
        return sum_over_ranks(tensor)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.sum_gradient(gradients[0]), None, None
