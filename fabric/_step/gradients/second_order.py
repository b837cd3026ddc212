"""Gradients that were made with `create_graph=True`, on several ranks.

Their values are averaged like any others, but their graph is this rank's alone. A Hessian-vector product taken through
it would differ by rank, and the replicas would drift apart. So the values can be used, and differentiating them raises.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric.errors import UsageError


def refuse_differentiation(parameters: Iterable[Tensor]) -> None:
    """Give each gradient a graph whose backward pass raises."""
    with torch.enable_grad():
        for parameter in parameters:
            if parameter.grad is not None and parameter.requires_grad:
                parameter.grad = _NotDifferentiable.apply(parameter.grad.detach(), parameter)


class _NotDifferentiable(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, gradient: Tensor, parameter: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UsageError(
            "`.grad` is averaged over the ranks, but its graph from create_graph=True is one rank's alone, so it "
            "cannot be differentiated. Take first derivatives with torch.autograd.grad(..., create_graph=True), and "
            "pass what you derive from them to fabric.backward() or fabric.all_reduce(). Or run on one device."
        )
