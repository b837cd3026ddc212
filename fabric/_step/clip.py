"""The norm of a whole gradient, however it is sharded, and clipping by it."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, torch_private
from fabric.errors import NonFiniteError


def total_norm(gradients: Iterable[Tensor], order: float, comm: Communicator) -> Tensor:
    """The norm that one process would find, as a plain tensor on this rank's device."""
    unsharded: list[Tensor] = []
    by_copies: dict[int, list[Tensor]] = {}
    for gradient in gradients:
        if shards.is_sharded(gradient):
            by_copies.setdefault(_copies(gradient, comm.size), []).append(shards.to_local(gradient))
        else:
            unsharded.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    if not by_copies:
        return _norm(unsharded, order, comm.device)
    by_copies.setdefault(comm.size, []).extend(unsharded)
    # A shard that several ranks hold must count once.
    own = [_norm(parts, order, comm.device) / copies ** (1 / order) for copies, parts in by_copies.items()]
    dtype = torch.float64 if _any_float64(by_copies) else torch.float32  # the same on a rank whose shards are empty
    with comm.call("clip_gradients"):
        return torch.linalg.vector_norm(comm.all_gather_tensor(torch.stack(own).to(dtype)), order)


def _any_float64(by_copies: dict[int, list[Tensor]]) -> bool:
    return any(part.dtype in (torch.float64, torch.complex128) for parts in by_copies.values() for part in parts)


def _copies(gradient: Any, world_size: int) -> int:
    """How many ranks hold each shard of a DTensor."""
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return world_size // math.prod(size for size, placement in sizes if not placement.is_replicate())


def _norm(tensors: list[Tensor], order: float, device: torch.device) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), device=device)
    norms: list[Tensor] = []
    if full_width := [tensor for tensor in tensors if tensor.element_size() >= 4]:
        norms += torch_private.foreach_norm(full_width, order)
    if half_width := [tensor for tensor in tensors if tensor.element_size() < 4]:
        norms += torch_private.foreach_norm(half_width, order, torch.float32)
    return torch.linalg.vector_norm(shards.stack_scalars(norms, device), order)


def clip_(gradients: Iterable[Tensor], norm: Tensor, max_norm: float | None, max_value: float | None) -> None:
    """Clip in place, with the arithmetic of `torch.nn.utils`. A limit of 0 clips nothing."""
    values = [shards.to_local(gradient) for gradient in gradients]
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
