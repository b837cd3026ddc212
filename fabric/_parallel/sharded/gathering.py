"""Gathering a DTensor over shared memory, where DTensor itself would go through gloo."""

import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import Shard

from fabric._comm.communicator import Communicator
from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors import shards


def full_tensor(tensor: Any, job: Communicator) -> Tensor:
    """`shards.full_tensor` of a DTensor, which is left to do all but plain values that one axis shards."""
    local, placements = shards.to_local(tensor).detach(), tensor.placements
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    is_simple = len(axes) == 1 and type(placements[axes[0]]) is Shard and type(local) is Tensor
    if not (job.uses_shared_memory and is_simple):
        return shards.full_tensor(tensor)
    collectives, dim = GroupCollectives(job, tensor.device_mesh.get_group(axes[0])), placements[axes[0]].dim
    own, length = local.movedim(dim, 0), tensor.shape[dim]
    parts = own.new_empty(collectives.size, math.ceil(length / collectives.size), *own.shape[1:])
    parts[collectives.rank, : len(own)] = own  # the last ranks may have fewer rows
    collectives.all_gather(parts, parts[collectives.rank])
    return parts.flatten(0, 1)[:length].movedim(0, dim).contiguous()
