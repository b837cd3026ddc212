"""The norm of a gradient of which each rank holds only shards."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards


def norm_over_ranks(
    sharded: list[Tensor],
    unsharded: list[Tensor],
    norm: Callable[[list[Tensor]], Tensor],
    order: float,
    comm: Communicator,
) -> Tensor:
    """Join the ranks' results of `norm`, which is that of plain tensors. What several ranks hold counts once."""
    by_copies: dict[int, list[Tensor]] = {}
    for gradient in sharded:
        by_copies.setdefault(_copies(gradient, comm.size), []).append(shards.to_local(gradient))
    by_copies.setdefault(comm.size, []).extend(unsharded)
    own = [norm(parts) / copies ** (1 / order) for copies, parts in by_copies.items()]
    # A rank whose shards are empty must send the same dtype.
    is_float64 = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in (*sharded, *unsharded))
    dtype = torch.float64 if is_float64 else torch.float32
    with comm.call("clip_gradients"):
        return torch.linalg.vector_norm(comm.all_gather_tensor(torch.stack(own).to(dtype)), order)


def _copies(gradient: Any, world_size: int) -> int:
    """How many ranks hold each shard of a DTensor."""
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return world_size // math.prod(size for size, placement in sizes if not placement.is_replicate())
