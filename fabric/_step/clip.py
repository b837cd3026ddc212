"""The norm of a whole gradient, however it is sharded, and clipping by it."""

import math
from functools import partial

import torch
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, torch_private
from fabric.errors import NonFiniteError


def total_norm(gradients: list[Tensor], order: float, comm: Communicator) -> Tensor:
    """The norm that one process would find, as a plain tensor on this rank's device."""
    if shards.are_plain(gradients):
        return _norm(gradients, order, comm.device)
    sharded: list[Tensor] = []
    unsharded: list[Tensor] = []
    for gradient in gradients:
        if shards.is_sharded(gradient):
            sharded.append(gradient)
        else:
            unsharded.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    if not sharded:
        return _norm(unsharded, order, comm.device)
    from fabric._step.gradients.sharded_norm import norm_over_ranks

    return norm_over_ranks(sharded, unsharded, partial(_norm, order=order, device=comm.device), order, comm)


def _norm(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    tensors = list(filter(Tensor.numel, tensors))
    if not tensors:
        return torch.zeros((), device=device)
    norms: list[Tensor] = []
    if full_width := [tensor for tensor in tensors if tensor.itemsize >= 4]:
        norms += torch_private.foreach_norm(full_width, order)
    if len(full_width) < len(tensors):
        half_width = [tensor for tensor in tensors if tensor.itemsize < 4]
        norms += torch_private.foreach_norm(half_width, order, torch.float32)
    return torch.linalg.vector_norm(shards.stack_scalars(norms, device), order)


def clip_(gradients: list[Tensor], norm: Tensor, max_norm: float | None, max_value: float | None) -> None:
    """Clip in place, with the arithmetic of `torch.nn.utils`. A limit of 0 clips nothing."""
    values = shards.all_to_local(gradients)
    if max_norm:
        shards.scale_(values, torch.clamp(max_norm / (norm + 1e-6), max=1.0))
    elif max_value and values:
        torch_private.foreach_clamp_min_(values, -max_value)
        torch_private.foreach_clamp_max_(values, max_value)


def require_finite(norm: Tensor) -> None:
    """Raise unless the norm is finite. This waits for the device."""
    if not math.isfinite(value := norm.item()):
        raise NonFiniteError(
            f"The gradient norm is {value}. Look for the cause in the loss or the data, or pass "
            "error_if_nonfinite=False to clip_gradients and skip such steps yourself."
        )
