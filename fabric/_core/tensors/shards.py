"""Helpers for a tensor that may be a DTensor. DTensor's module is slow to import, so this file avoids that."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import torch_private

ShardBounds = tuple[tuple[int, ...], tuple[int, ...]]
"""A shard's offset and size in each dimension of the full tensor."""


def is_sharded(tensor: Any) -> bool:
    """Whether this is a DTensor."""
    if type(tensor) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def to_local(tensor: Any) -> Tensor:
    """The dense values that this rank holds, as a tensor that can be changed in place."""
    if is_sharded(tensor):
        return torch_private.dtensor_shard(tensor)
    return torch_private.sparse_values(tensor) if tensor.is_sparse else tensor


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether each tensor is its own `to_local`. This takes a fraction of the time of asking each."""
    return set(map(type, tensors)) <= {Tensor} and not any(map(attrgetter("is_sparse"), tensors))


def all_to_local(tensors: list[Tensor]) -> list[Tensor]:
    """`to_local` of each tensor."""
    return tensors if are_plain(tensors) else list(map(to_local, tensors))


def full_tensor(tensor: Any) -> Tensor:
    """The unsharded tensor. For a DTensor this is an all-gather, which all ranks must call."""
    if not is_sharded(tensor):
        return tensor
    from fabric._core.tensors import nested_shards

    return nested_shards.full_tensor(tensor.detach().to(tensor.device_mesh.device_type))


def shard_bounds(tensor: Any) -> ShardBounds:
    """Which part of the full tensor this rank holds."""
    if not is_sharded(tensor):
        return (0,) * tensor.dim(), tuple(tensor.shape)
    return torch_private.dtensor_shard_bounds(tensor)


def shard_dims(tensor: Any) -> list[int | None]:
    """For each axis of a DTensor's mesh, the dimension that it shards, or None."""
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def reduce_partial(tensor: Any) -> Tensor:
    """Finish the reduction that a DTensor with a `Partial` placement still owes. That is a collective."""
    if not is_sharded(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.detach().to(tensor.device_mesh.device_type).redistribute(placements=placements)


def slices(bounds: ShardBounds) -> tuple[slice, ...]:
    """The index that selects a shard from the full tensor."""
    return tuple(slice(offset, offset + size) for offset, size in zip(*bounds, strict=True))


def read(values: Any) -> Tensor:
    """A copy of all of `values`: a tensor, which may be mapped from a file, or something that loads when indexed."""
    return values.detach().clone() if isinstance(values, Tensor) else values[...]


def read_into(target: Tensor, values: Any, index: tuple[slice, ...]) -> None:
    """Fill a plain tensor with one region of `values`: a tensor, or a lazy one, of which only that region is read."""
    if isinstance(values, Tensor):
        target.copy_(values.detach()[index])
    else:
        values.read_into(target, index)


def shard_like(values: Any, template: Any, device: torch.device | None = None) -> Tensor:
    """The full `values` as a DTensor that is sharded like `template`, on its device unless another is given.

    Only this rank's shard of `values` is read.
    """
    part = values[slices(shard_bounds(template))]  # which is new memory already if they are lazy
    part = part.to(device or to_local(template).device, copy=isinstance(values, Tensor)).contiguous()
    return torch_private.dtensor_like(template, part)


def stack_scalars(scalars: Sequence[Tensor], device: torch.device) -> Tensor:
    """The scalars in one vector on `device`, with one copy from each other device, since a copy may wait."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for scalar in scalars:
        by_device.setdefault(scalar.device, []).append(scalar)
    return torch.cat([torch.stack(group).to(device) for group in by_device.values()])


def scale_(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply plain tensors in place, on whichever devices they are.

    CUDA rounds a factor that is on the device to the tensors' dtype, and launches a kernel for each tensor unless the
    factor has that dtype already. In fp16 a loss scale would be infinite, so those take the kernel that unscales.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    with torch.no_grad():
        for (device, dtype), group in groups.items():
            if not isinstance(factor, Tensor):
                torch_private.foreach_mul_(group, factor)
            elif dtype == torch.float16:
                found = torch.zeros((), dtype=torch.float32, device=device)
                torch_private.foreach_unscale_and_check_(group, found, factor.to(device, torch.float32))
            else:
                torch_private.foreach_mul_(group, factor.to(device, factor.dtype if device.type == "cpu" else dtype))
