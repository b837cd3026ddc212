"""The ranks of a job, laid out along named axes. Every process group that a strategy needs is made here.

Ranks fill the mesh in row-major order, so neighbours on the last axis are neighbouring ranks, and share a machine
where that is possible. Three facts about each axis decide everything else: whether the ranks along it get different
parts of a batch, or of a sequence, and whether they average their gradients at each step.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fabric._comm.communicator import Communicator
from fabric.errors import ConfigError


@dataclass(frozen=True)
class Axis:
    """One axis of a strategy's mesh.

    Args:
        name: Its name in `strategy.device_mesh`.
        size: How many ranks lie along it. The sizes of all axes multiply to the number of ranks.
        splits_batch: Whether the ranks along it get different parts of each batch. False for tensor parallelism.
        syncs_gradients: Whether the ranks along it keep their gradients equal. False for local SGD.
        splits_sequence: Whether the ranks along it get the same batch, but compute different parts of its sequences.

    Example:
        ```python
        [Axis("data", 2), Axis("tensor", 4, splits_batch=False)]
        ```
    """

    name: str
    size: int
    splits_batch: bool = True
    syncs_gradients: bool = True
    splits_sequence: bool = False

    @property
    def splits_data(self) -> bool:
        """Whether the ranks along it compute different losses."""
        return self.splits_batch or self.splits_sequence


class Mesh:
    """This rank's place among the axes, and its communicators along them. All ranks construct it together."""

    def __init__(self, comm: Communicator, axes: Sequence[Axis], device_mesh: DeviceMesh | None = None) -> None:
        """`device_mesh` is one that the user has made for these axes."""
        if math.prod(axis.size for axis in axes) != comm.size:
            sizes = " times ".join(f"{axis.name}={axis.size}" for axis in axes)
            raise ConfigError(f"The mesh, {sizes}, is not the job's {comm.size} ranks. Change a size, or `devices`.")
        self.axes, self.comm = tuple(axes), comm
        self._layout = np.arange(comm.size).reshape([axis.size for axis in axes])
        self._groups: dict[tuple[int, ...], Any] = {}
        self._device_mesh = device_mesh

        self.data_comm = self.comm_along([axis.name for axis in axes if axis.splits_data and axis.syncs_gradients])
        """The ranks that compute other losses with the same part of the model, and average their gradients."""
        self.gradient_comm = self.comm_along([axis.name for axis in axes if axis.syncs_gradients])
        """The ranks whose copies of an unsharded parameter stay equal to this one's."""
        self.batch_comm = self.comm_along([axis.name for axis in axes if not axis.splits_batch])
        """The ranks that get the same batches as this one."""
        self.data_world_size = math.prod(axis.size for axis in axes if axis.splits_batch)
        self.data_rank = self.data_rank_of(comm.rank)
        self.loss_count = math.prod(axis.size for axis in axes if axis.splits_data)
        """How many different losses the ranks compute in one pass."""
        firsts = self._layout[tuple(slice(None) if axis.splits_data else slice(1) for axis in axes)]
        self.first_partners: list[int] = np.broadcast_to(firsts, self._layout.shape).flatten().tolist()
        """For each rank, the first rank that computes the same loss, which stands for it in a `gather` or a sum."""
        if self.data_world_size < comm.size:
            self.data_group()  # now, while all ranks are here

    def data_rank_of(self, rank: int) -> int:
        """Which part of each batch a rank gets."""
        return self._index_along(rank, [axis for axis in self.axes if axis.splits_batch])

    def loss_index_of(self, rank: int) -> int:
        """Which of the `loss_count` losses a rank computes."""
        return self._index_along(rank, [axis for axis in self.axes if axis.splits_data])

    def _index_along(self, rank: int, axes: list[Axis]) -> int:
        result = 0
        for axis, index in zip(self.axes, np.unravel_index(rank, self._layout.shape), strict=True):
            if axis in axes:
                result = result * axis.size + int(index)
        return result

    def data_group(self) -> Any:
        """The process group of this rank and those at its place that have the other parts of each batch."""
        return self._group_along([axis.name for axis in self.axes if axis.splits_batch])

    def device_mesh(self) -> DeviceMesh:
        """The same mesh as torch's `DeviceMesh`. All ranks make the first call together."""
        if self._device_mesh is None:
            self._device_mesh = self.merged_device_mesh({axis.name: [axis.name] for axis in self.axes})
        return self._device_mesh

    def merged_device_mesh(self, merged: Mapping[str, list[str]]) -> DeviceMesh:
        """A `DeviceMesh` of which each axis stands for neighbouring axes of this one. All ranks call this together."""
        groups = [self._group_along(names) for names in merged.values()]
        layout = torch.tensor(self._layout, device="cpu").reshape([self._size_along(n) for n in merged.values()])
        return DeviceMesh.from_group(groups, self.comm.device.type, layout, mesh_dim_names=tuple(merged))

    def comm_along(self, names: list[str]) -> Communicator:
        """The communicator of the ranks that differ from this one only along these axes."""
        size = self._size_along(names)
        if size == self.comm.size:
            return self.comm
        if size == 1:
            return self.comm.for_this_rank()
        return self.comm.for_group(self._group_along(names))

    def _size_along(self, names: list[str]) -> int:
        return math.prod(axis.size for axis in self.axes if axis.name in names)

    def _group_along(self, names: list[str]) -> Any:
        """The process group of the ranks that differ from this one only along these axes."""
        size = self._size_along(names)
        if size == self.comm.size:
            return self.comm.process_group
        chosen = tuple(number for number, axis in enumerate(self.axes) if axis.name in names and axis.size > 1)
        if chosen not in self._groups:
            members = np.moveaxis(self._layout, chosen, range(-len(chosen), 0)).reshape(-1, size)
            self._groups[chosen], _ = dist.new_subgroups_by_enumeration(
                members.tolist(), timeout=self.comm.timeout, backend=self.comm.backend
            )
        return self._groups[chosen]
