"""The transport over torch.distributed: the device's own backend (gloo, NCCL and so on) for tensors."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from fabric._comm.transports.base import Channel, Transport
from fabric._core.tensors.flat import as_bytes

OPS = {"sum": dist.ReduceOp.SUM, "product": dist.ReduceOp.PRODUCT, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
all_gather_into_tensor = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # newer torch has renamed it


def backends_by_device(group: dist.ProcessGroup) -> dict[str, str]:
    """The backend that a group uses for each type of device that it serves, such as `{"cuda": "nccl"}`."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def backend_of(group: dist.ProcessGroup) -> str:
    """A group's backend, in a form that `new_group` takes."""
    backend = str(dist.get_backend(group))
    return dist.get_backend_config(group) if backend == dist.Backend.UNDEFINED else backend


class C10dTransport(Transport):
    """Moves tensors over a process group.

    Args:
        get_group: Gives the process group. It is called at the first use, which all ranks make together.
        backend: That group's backend.
        channel: The channel between the same ranks.
        device: This rank's device.
    """

    def __init__(
        self, get_group: Callable[[], dist.ProcessGroup], backend: str, channel: Channel, device: torch.device
    ) -> None:
        super().__init__(channel)
        self.name = self.backend = backend
        self._get_group, self.device = get_group, device
        self.known_group: dist.ProcessGroup | None = None
        """The process group, once it has been used."""
        self._default_group = dist.group.WORLD

    @property
    @override
    def process_group(self) -> dist.ProcessGroup:
        if dist.group.WORLD not in (None, self._default_group):  # the script has destroyed all groups, and begun anew
            self.known_group, self._default_group = None, dist.group.WORLD
            with suppress(AttributeError):
                del self._device_types
        if self.known_group is None:
            self.known_group = self._get_group()
        return self.known_group

    @override
    def all_reduce(self, tensor: Tensor, op: str) -> None:
        # The backends have no 16-bit integers, and would add booleans as bytes.
        dtype = torch.int32 if tensor.dtype in (torch.int16, torch.bool) else tensor.dtype
        sent = tensor.to(self._device_for(tensor), dtype)
        dist.all_reduce(sent, OPS[op], self.process_group)
        if sent is not tensor:
            tensor.copy_(sent)

    @override
    def all_gather(self, tensor: Tensor) -> Tensor:
        sent = tensor.to(self._device_for(tensor))
        rows = sent.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            all_gather_into_tensor(as_bytes(rows), as_bytes(sent), self.process_group)
        return rows.to(tensor.device)

    @override
    def broadcast(self, tensor: Tensor, src: int) -> None:
        own = as_bytes(tensor)
        sent = own.to(self._device_for(tensor))
        dist.broadcast(sent, group=self.process_group, group_src=src)
        if sent is not own:
            own.copy_(sent)

    @override
    def needs_device_copy(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and "cpu" not in self._device_types

    @cached_property
    def _device_types(self) -> list[str]:
        return list(backends_by_device(self.process_group))

    def _device_for(self, tensor: Tensor) -> torch.device:
        """Where the group can take the tensor: NCCL takes no CPU tensors, for example, and gloo no MPS ones."""
        if tensor.device.type in self._device_types:
            return tensor.device
        if "cpu" in self._device_types:
            return torch.device("cpu")
        if self.device.type in self._device_types:
            return self.device
        return torch.device(self._device_types[0])  # a GPU's subgroup, given to a Fabric on the CPU
