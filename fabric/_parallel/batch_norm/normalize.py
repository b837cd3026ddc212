"""Batch norm's forward and backward passes over the global batch, each with one collective.

As in torch, only the input and a few vectors are kept for backward. The gradients of the weight and the bias are this
rank's own, and are reduced with all the others.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import is_inside_torch_func
from fabric._parallel.batch_norm import kernels
from fabric._parallel.batch_norm.statistics import Exchange, Statistics, as_row, combine
from fabric.errors import UsageError


def batch_norm(
    exchange: Exchange,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """`F.batch_norm` in training mode, as if it were given the inputs of all ranks."""
    if torch.compiler.is_compiling():
        from fabric._parallel.batch_norm import compiled  # it registers operators

        statistics = combine(compiled.gather(_differentiable_row(input), exchange))
        inverse_std = (statistics.variance + eps).rsqrt()
        output = kernels.differentiable_normalize(input, weight, bias, statistics.mean, inverse_std)
    else:
        _check(input, running_mean, weight)
        with torch.no_grad():
            row = as_row(*kernels.moments(input, eps), kernels.values_per_channel(input))
            statistics = combine(exchange.gather(row))
        output = _Normalize.apply(input, weight, bias, statistics, eps, exchange)

    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            mean, variance, count = statistics
            _update(running_mean, mean, momentum)
            _update(running_var, variance * (count / (count - 1).clamp(min=1)), momentum)
    return output


def _check(input: Tensor, running_mean: Tensor | None, weight: Tensor | None) -> None:
    if is_inside_torch_func() or is_sharded(input) or is_sharded(weight):
        where = "under torch.func" if is_inside_torch_func() else "of a DTensor"
        raise UsageError(
            f"Batch norm {where} cannot use the global batch. Pass sync_batchnorm=False to fabric.setup()."
        )
    for vector in (running_mean, weight):
        if vector is not None and len(vector) != input.shape[1]:
            raise RuntimeError(f"This batch norm has {len(vector)} channels, but its input has {input.shape[1]}.")


def _update(running: Tensor, value: Tensor, momentum: float | Tensor) -> None:
    if not torch.compiler.is_compiling():
        # As in torch, autograd must not see this change, since a forward in eval mode may have saved the tensor.
        running = running.data
    running.copy_(running.to(value.dtype).lerp(value, momentum))


def _differentiable_row(input: Tensor) -> Tensor:
    return as_row(*kernels.differentiable_moments(input), kernels.values_per_channel(input))


class _Normalize(torch.autograd.Function):
    """Normalizes by the given statistics. Its backward pass treats them as functions of all ranks' inputs."""

    @staticmethod
    @override
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Statistics,
        eps: float,
        exchange: Exchange,
    ) -> Tensor:
        inverse_std = (statistics.variance + eps).rsqrt()
        ctx.save_for_backward(input, weight, statistics.mean, inverse_std, statistics.values_per_channel)
        ctx.eps, ctx.exchange, ctx.counts = eps, exchange, exchange.counts
        return kernels.normalize(input, weight, bias, statistics.mean, inverse_std, eps)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        input, weight, mean, inverse_std, count = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():  # as for a gradient penalty, which needs the statistics as functions of the input
            mean, variance, count = combine(ctx.exchange.gather_with_gradient(_differentiable_row(input)))
            inverse_std = (variance + ctx.eps).rsqrt()

        plain, centred = kernels.gradient_sums(gradient, input, mean, inverse_std)
        for_input = None
        if needs_input:
            # Repeats have had no part in the statistics, so no gradient goes through those from them or to them.
            means = ctx.exchange.sum_gradient(torch.stack([plain, centred]) * ctx.counts) / count
            for_input = kernels.input_gradient(gradient, input, weight, mean, inverse_std, means * ctx.counts)
        return (
            for_input,
            centred * inverse_std if needs_weight else None,
            plain if needs_bias else None,
            None,
            None,
            None,
        )
