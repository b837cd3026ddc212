"""`TorchCollective`: torch.distributed's calls on one process group, for programs whose ranks have different roles."""

import os
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout as default_pg_timeout
from typing_extensions import Self

from fabric._comm.join import group as job
from fabric._comm.join import roles
from fabric._core.config.settings import choose
from fabric.errors import UsageError


class TorchCollective:
    """Each collective is torch's own, on this object's group. As in torch, `src` and `dst` are ranks of the whole job.

    Example:
        ```python
        world = TorchCollective().setup(backend="gloo")
        learners = world.new_group(ranks=list(range(1, world.world_size)))
        ```
    """

    manages_default_group: ClassVar[bool] = False
    """Whether `setup` has started the default process group."""
    _live_groups: ClassVar[set[dist.ProcessGroup]] = set()

    def __init__(self) -> None:
        self._group: Any = None

    @property
    def group(self) -> Any:
        """The group that `create_group` has made, or else all ranks."""
        return dist.group.WORLD if self._group is None else self._group

    @property
    def rank(self) -> int:
        """This rank's index in the group, or -1 if it is no member."""
        return dist.get_rank(self.group)

    @property
    def world_size(self) -> int:
        """The number of ranks in the group, or -1 if this is no member."""
        return dist.get_world_size(self.group)

    # Groups

    def setup(self, main_address: str | None = None, main_port: str | int | None = None, **kwargs: Any) -> Self:
        """Start the default process group, unless one exists. All ranks call this.

        From then on a rank may construct Fabrics of its own, without waiting for the others to do the same.
        """
        if not self.is_initialized():
            given = {"MASTER_ADDR": main_address, "MASTER_PORT": main_port}
            added = {name: str(value) for name, value in given.items() if value is not None and name not in os.environ}
            os.environ.update(added)
            try:
                self.init_group(**kwargs)
            finally:
                for name in added:
                    del os.environ[name]
            TorchCollective.manages_default_group = True
        roles.join()
        return self

    def create_group(self, **kwargs: Any) -> Self:
        """Make this object's group, from the arguments of `torch.distributed.new_group`. All ranks call this."""
        if self._group is not None:
            raise UsageError("This TorchCollective has a group already. Make another TorchCollective for a new one.")
        self._group = self.new_group(**kwargs)
        return self

    def teardown(self) -> Self:
        """Destroy this object's group and, once no other is left, the default group that `setup` has started."""
        is_member = self.group != dist.GroupMember.NON_GROUP_MEMBER
        self.destroy_group(self._group)
        self._group = None
        if is_member and self.manages_default_group and not self._live_groups and self.is_initialized():
            job.leave()
            dist.destroy_process_group()
            TorchCollective.manages_default_group = False
        return self

    @classmethod
    def is_available(cls) -> bool:
        return dist.is_available()

    @classmethod
    def is_initialized(cls) -> bool:
        return dist.is_initialized()

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        dist.init_process_group(**kwargs)

    @classmethod
    def new_group(cls, **kwargs: Any) -> Any:
        group = dist.new_group(**kwargs)
        roles.join()
        if isinstance(group, dist.ProcessGroup):
            cls._live_groups.add(group)
        return group

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        if group in cls._live_groups:
            cls._live_groups.remove(group)
            dist.destroy_process_group(group)

    # Tensors

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        dist.broadcast(tensor, src, self.group)
        return tensor

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Tensor:
        dist.all_reduce(tensor, _native(op), self.group)
        return tensor

    def reduce(self, tensor: Tensor, dst: int, op: Any = "sum") -> Tensor:
        dist.reduce(tensor, dst, _native(op), self.group)
        return tensor

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        dist.all_gather(tensor_list, tensor, self.group)
        return tensor_list

    def gather(self, tensor: Tensor, gather_list: Any, dst: int = 0) -> list[Tensor]:
        dist.gather(tensor, gather_list, dst, self.group)
        return gather_list

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor] | None, src: int = 0) -> Tensor:
        dist.scatter(tensor, scatter_list, src, self.group)
        return tensor

    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: Any = "sum") -> Tensor:
        dist.reduce_scatter(output, input_list, _native(op), self.group)
        return output

    def all_to_all(self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]) -> list[Tensor]:
        dist.all_to_all(output_tensor_list, input_tensor_list, self.group)
        return output_tensor_list

    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        dist.send(tensor, dst, self.group, tag)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        dist.recv(tensor, src, self.group, tag)
        return tensor

    # Objects

    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        dist.all_gather_object(object_list, obj, self.group)
        return object_list

    def broadcast_object_list(self, object_list: list[Any], src: int, device: torch.device | None = None) -> list[Any]:
        dist.broadcast_object_list(object_list, src, self.group, device)
        return object_list

    def gather_object(self, obj: Any, object_gather_list: Any, dst: int = 0) -> list[Any]:
        dist.gather_object(obj, object_gather_list, dst, self.group)
        return object_gather_list

    def scatter_object_list(
        self, scatter_object_output_list: list[Any], scatter_object_input_list: list[Any] | None, src: int = 0
    ) -> list[Any]:
        dist.scatter_object_list(scatter_object_output_list, scatter_object_input_list, src, self.group)
        return scatter_object_output_list

    # Waiting

    def barrier(self, device_ids: list[int] | None = None) -> None:
        if self.group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.barrier(self.group, device_ids=device_ids)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        dist.monitored_barrier(self.group, timeout, wait_all_ranks)


def _native(op: Any) -> Any:
    """torch's operation for a name such as "sum" or "bor"."""
    if not isinstance(op, str):
        return op
    names = [name.lower() for name in dist.ReduceOp.RedOpType.__members__]
    return getattr(dist.ReduceOp, choose("op", op, names).upper())
