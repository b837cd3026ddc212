"""Which rank writes a shard that several ranks hold.

A DTensor's mesh says who holds what, so a rank needs no list from the others: the writer is the rank at the same place
on the axes that shard the tensor, and at the first place on the rest. If the mesh is a part of the job, other parts
hold replicas on meshes of their own, and the mesh of rank 0's tensor is the one that writes.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards


class HeldShard(NamedTuple):
    """A shard that this rank holds."""

    name: str
    bounds: shards.ShardBounds
    values: Tensor
    tensor: Any
    """The tensor that it is a shard of."""


def choose(held: list[HeldShard], comm: Communicator) -> list[int]:
    """The writer of each shard. All ranks call this."""
    ranks_of = functools.cache(lambda mesh: mesh.mesh.cpu())
    as_list = functools.cache(lambda mesh: ranks_of(mesh).tolist())  # cached, so that a pickle holds it once
    dtensors = [shard for shard in held if shards.is_sharded(shard.tensor)]
    meshes = {name: tensor.device_mesh for name, _, _, tensor in dtensors if tensor.device_mesh.size() < comm.size}
    # XLA's sharded tensors have no such mesh. Its ranks are whole machines, and compare their lists.
    without_mesh = [shard[:2] for shard in held if not shards.is_sharded(shard.tensor)]
    writing_meshes, compares = comm.broadcast(
        ({name: as_list(mesh) for name, mesh in meshes.items()}, bool(without_mesh))
    )

    lowest_holder: dict[Any, int] = {}
    if compares:
        for rank, theirs in enumerate(comm.all_gather_object(without_mesh)):
            for shard in theirs:
                lowest_holder.setdefault(shard, rank)

    def writer_of(name: str, bounds: shards.ShardBounds, tensor: Any) -> int:
        if not shards.is_sharded(tensor):
            return lowest_holder.get((name, bounds), comm.rank)
        ranks = ranks_of(tensor.device_mesh)
        if name in writing_meshes and (theirs := torch.tensor(writing_meshes[name], device="cpu")).shape == ranks.shape:
            ranks = theirs
        if (coordinate := tensor.device_mesh.get_coordinate()) is None:
            return comm.rank
        axes = zip(coordinate, shards.shard_dims(tensor), strict=True)
        return int(ranks[tuple(0 if dim is None else at for at, dim in axes)])

    return [writer_of(name, bounds, tensor) for name, bounds, _, tensor in held]
