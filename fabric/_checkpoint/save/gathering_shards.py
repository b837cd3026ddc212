"""Putting a DTensor together on rank 0's CPU, for a single file or an export."""

from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards

_MAX_SLICES = 8


def gather_dtensor(tensor: Any, is_rank_zero: bool) -> Tensor:
    """All-gather in slices of a dimension that is not sharded, so that a device never holds all of a large tensor."""
    unsharded_dims = [dim for dim in range(tensor.dim()) if dim not in shards.shard_dims(tensor)]
    if not unsharded_dims or not tensor.numel() or tensor.device_mesh.device_type == "cpu":
        full = shards.full_tensor(tensor)
        return full.cpu() if is_rank_zero else tensor
    dim = max(unsharded_dims, key=tensor.size)
    slices = []
    for local in shards.to_local(tensor).detach().chunk(_MAX_SLICES, dim):
        shape = list(tensor.shape)
        shape[dim] = local.size(dim)
        meta = torch.empty(shape, device="meta")
        part = type(tensor).from_local(
            local.contiguous(), tensor.device_mesh, tensor.placements, shape=meta.shape, stride=meta.stride()
        )
        full = shards.full_tensor(part)
        if is_rank_zero:
            slices.append(full.cpu())
    return torch.cat(slices, dim) if is_rank_zero else tensor
