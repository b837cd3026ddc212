"""Gathering a DTensor that the tensor or expert axis has split, and whose parts FSDP has split again.

torch's own `full_tensor` warns of the two all-gathers. In torch 2.9 it also returns wrong values if both have split one
dimension, and FSDP's parts are uneven.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard


def full_tensor(tensor: Any) -> Tensor:
    """Undo FSDP's split, and then the other. Any other layout is left to torch."""
    mesh, placements = tensor.device_mesh, tensor.placements
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if len(axes) != 2 or not _is_nested(*(placements[axis] for axis in axes)):
        return tensor.full_tensor()
    fsdp_axis, other_axis = axes
    shape, dim = list(tensor.shape), placements[other_axis].dim
    longest = -(-shape[dim] // mesh.size(other_axis))
    shape[dim] = max(0, min(longest, shape[dim] - longest * mesh.get_local_rank(other_axis)))
    part = _gather_along(tensor.to_local(), mesh, fsdp_axis, placements[fsdp_axis].dim, shape)
    return _gather_along(part, mesh, other_axis, dim, tensor.shape)


def _is_nested(first: Any, second: Any) -> bool:
    """Whether the first placement splits what the second has left. FSDP marks that with a `split_factor`."""
    if first.is_partial() or type(second) is not Shard:
        return False
    return hasattr(first, "split_factor") or first.dim != second.dim


def _gather_along(local: Tensor, mesh: Any, axis: int, dim: int, shape: Sequence[int]) -> Tensor:
    placements = [Shard(dim) if number == axis else Replicate() for number in range(mesh.ndim)]
    meta = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=meta.shape, stride=meta.stride()).full_tensor()
