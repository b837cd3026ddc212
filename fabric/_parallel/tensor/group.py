"""What the ranks of a tensor group send each other in forward and backward, as in Megatron-LM.

A tensor here is plain, and either whole and equal on all ranks, or a rank's part of the features in its last dimension.
The parts are those of `torch.chunk`, as a DTensor's shards are.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors import torch_private


class TensorGroup:
    """The differentiable collectives of one model's split layers."""

    def __init__(self, collectives: GroupCollectives) -> None:
        self.collectives = collectives
        self._last_input: tuple[Tensor, int, Tensor] | None = None
        """The latest argument of `sum_gradient`, its version then, and the result."""

    def sum_gradient(self, whole: Tensor) -> Tensor:
        """The input of a colwise layer, of whose gradient each rank computes a term.

        Layers that get the same input one after the other, as query, key and value do, share one all-reduce.
        """
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        last, version = self._last_input, torch_private.version(whole)
        if last is None or last[0] is not whole or last[1] != version:
            last = self._last_input = whole, version, _SumGradient.apply(whole, self)
        return last[2]

    def forget_input(self) -> None:
        """Let go of the latest input, which no other layer will get."""
        self._last_input = None

    def sum(self, term: Tensor) -> Tensor:
        """The sum over the ranks. Each term has the sum's own gradient, so autograd needs to see only a copy."""
        total = term.clone(memory_format=torch.contiguous_format)
        self.collectives.all_reduce(total.detach())
        return total

    def gather(self, part: Tensor, features: int) -> Tensor:
        """The whole tensor, which has that many features."""
        return _Gather.apply(part, features, self)

    def scatter(self, whole: Tensor) -> Tensor:
        """This rank's part of the features."""
        return _Scatter.apply(whole, self)

    def bounds(self, features: int) -> tuple[int, int]:
        """Where this rank's part of that many features starts and stops."""
        rank, longest = self.collectives.rank, self.longest_part(features)
        return min(rank * longest, features), min((rank + 1) * longest, features)

    def longest_part(self, features: int) -> int:
        """How many of that many features the first rank has."""
        return math.ceil(features / self.collectives.size)


def _own_part(whole: Tensor, group: TensorGroup) -> Tensor:
    start, stop = group.bounds(whole.shape[-1])
    return whole[..., start:stop].clone(memory_format=torch.contiguous_format)


def _all_parts(part: Tensor, features: int, group: TensorGroup) -> Tensor:
    longest = group.longest_part(features)
    if part.shape[-1] < longest:
        part = F.pad(part, (0, longest - part.shape[-1]))
    parts = part.new_empty(group.collectives.size, *part.shape)
    group.collectives.all_gather(parts, part.contiguous())
    return torch.cat([each[..., : max(features - rank * longest, 0)] for rank, each in enumerate(parts)], -1)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, whole: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return whole.detach()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        ctx.group.forget_input()  # which a recomputation may have left
        return ctx.group.sum(gradients[0]), None


class _Gather(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, features: int, group: TensorGroup) -> Tensor:
        ctx.group = group
        return _all_parts(part, features, group)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _own_part(gradients[0], ctx.group), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, whole: Tensor, group: TensorGroup) -> Tensor:
        ctx.features, ctx.group = whole.shape[-1], group
        return _own_part(whole, group)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _all_parts(gradients[0], ctx.features, ctx.group), None
