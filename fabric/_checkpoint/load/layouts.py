"""Putting a loaded tensor on the device, and sharding it, as `records.layouts` has noted at the save.

A checkpoint may lack those records, so nothing may require them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.state import records
from fabric._core.tensors import shards, tree
from fabric.strategies import Strategy


class SavedLayouts:
    """The records of one checkpoint, translated to this job's device and mesh."""

    def __init__(self, saved: Any, strategy: Strategy, target: Any) -> None:
        """`target` is what is being loaded: a state, a module or an optimizer."""
        self._records: dict[str, dict[str, Any]] = getattr(saved, records.LAYOUTS, {})
        self._strategy = strategy
        self.has_devices = any("device" in record for record in self._records.values())
        """False for a checkpoint of a CPU run, and for one that has no records."""
        self._saved_meshes = {tuple(record["mesh_axes"]) for record in self._records.values() if "mesh_axes" in record}
        self._live_meshes = _parameter_meshes(target) if self._saved_meshes else []

    def device(self, path: tree.Path) -> torch.device:
        """The device of this job that corresponds to the one on which the tensor was saved."""
        name = self._records.get(repr(path), {}).get("device")
        rank_device = self._strategy.root_device
        if name == records.RANK_DEVICE:
            return rank_device
        kind, _, index = (name or "cpu").partition(":")
        if kind != rank_device.type or not index:
            return tensors.CPU
        # A single process may place tensors on several devices by hand.
        exists = self._strategy.world_size == 1 and int(index) < torch.accelerator.device_count()
        return torch.device(kind, int(index)) if exists else rank_device

    def differs_from(self, path: tree.Path, parameter: Any) -> bool:
        """Whether the saving job had this parameter's mesh, but did not shard the tensor at `path` over its axes.

        The dimensions do not count, since FSDP chooses them by the number of ranks.
        """
        if not shards.is_sharded(parameter):
            return False
        axes = records.mesh_axes(parameter.device_mesh)
        record = self._records.get(repr(path), {})
        saved = record.get("mesh_axes"), [dim is None for dim in record.get("shard_dims", ())]
        live = axes, [dim is None for dim in shards.shard_dims(parameter)]
        return tuple(axes) in self._saved_meshes and saved != live

    def template(self, path: tree.Path, shape: torch.Size, parameter: Tensor | None = None) -> Tensor | None:
        """A meta DTensor that is sharded as the tensor at `path` was. None if it was not, or this job has no mesh.

        `parameter` is the one that the tensor belongs to, whose mesh is preferred to any other.
        """
        record = self._records.get(repr(path), {}) if self._saved_meshes else {}
        if "mesh_axes" not in record:
            return None
        mesh = self._mesh(record["mesh_axes"], parameter)
        if mesh is None:
            return None
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        dim_of_axis = dict(zip(record["mesh_axes"], record["shard_dims"], strict=True))
        if dim_of_axis.keys().isdisjoint(records.mesh_axes(mesh)) and len(dim_of_axis) == mesh.ndim:
            dims = record["shard_dims"]
        else:
            dims = [dim_of_axis.get(axis) for axis in records.mesh_axes(mesh)]
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        return distribute_tensor(torch.empty(shape, device="meta"), mesh, placements, src_data_rank=None)

    def _mesh(self, axes: list[Any], parameter: Any) -> Any:
        """The mesh that has the saved axes. If the job is laid out in another way now, that of the parameters."""
        meshes = [parameter.device_mesh] if shards.is_sharded(parameter) else []
        meshes += self._live_meshes
        job_mesh = getattr(self._strategy, "device_mesh", None) if self._strategy.shards_model else None
        for mesh in (*meshes, job_mesh):
            if mesh is not None and records.mesh_axes(mesh) == axes:
                return mesh
        if meshes:
            return meshes[0]
        if job_mesh is not None and set(axes) < set(job_mesh.mesh_dim_names or ()):
            return job_mesh[tuple(axes)]
        return job_mesh


def _parameter_meshes(target: Any) -> list[Any]:
    parameters: list[Any] = []
    for _, leaf in tree.leaves(target):
        if isinstance(leaf, nn.Module):
            parameters += leaf.parameters()
        elif isinstance(leaf, Optimizer):
            parameters += [parameter for group in leaf.param_groups for parameter in group["params"]]
    return list(dict.fromkeys(parameter.device_mesh for parameter in parameters if shards.is_sharded(parameter)))
