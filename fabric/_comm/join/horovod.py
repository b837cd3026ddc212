"""The transport over Horovod.

Horovod pairs operations by name, and waits in silence for a partner that never comes. So a check comes before
each operation. All checks have the same name, so they always pair, and find a rank that is in another call or has
finished.
"""

import functools

import torch
from torch import Tensor
from typing_extensions import override

from fabric._comm.collectives.checks import checked_exchange
from fabric._comm.communicator import Communicator
from fabric._comm.transports.base import Channel, Transport
from fabric._comm.watchdog.call_log import FINISHED
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric._core.process import exit_hooks
from fabric._core.tensors.flat import as_bytes
from fabric._launch.detect.cluster import claim_rank

_LENGTH_BYTES = 8
_REDUCIBLE = (torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)


class HorovodChannel(Channel):
    """Its operations are called `name`. Needs `hvd.init()` to have been called."""

    def __init__(self, name: str = "fabric.message") -> None:
        import horovod.torch as hvd

        super().__init__(hvd.rank(), hvd.size(), CollectiveWatchdog(rank=hvd.rank(), members=range(hvd.size())))
        self._hvd, self._name = hvd, name

    @override
    def exchange(self, message: bytes) -> list[bytes]:
        # Horovod concatenates tensors of any lengths, so each message starts with its own.
        framed = bytearray(len(message).to_bytes(_LENGTH_BYTES, "little") + message)
        gathered = self._hvd.allgather(torch.frombuffer(framed, dtype=torch.uint8), self._name)
        unread = memoryview(gathered.numpy())
        messages = []
        while unread:
            end = _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES], "little")
            messages.append(bytes(unread[_LENGTH_BYTES:end]))
            unread = unread[end:]
        return messages

    @override
    def background(self) -> Channel:
        return HorovodChannel(f"{self._name}.background")


class HorovodTransport(Transport):
    """Needs `hvd.init()` to have been called."""

    name = "Horovod"

    def __init__(self) -> None:
        import horovod.torch as hvd

        super().__init__(HorovodChannel())
        self._hvd = hvd
        self._ops = {"sum": hvd.Sum, "product": hvd.Product, "min": hvd.Min, "max": hvd.Max}

    @override
    def all_reduce(self, tensor: Tensor, op: str) -> None:
        sent = torch.view_as_real(tensor) if tensor.is_complex() and op == "sum" else tensor
        if sent.dtype not in _REDUCIBLE and not sent.is_complex():
            sent = sent.float() if sent.is_floating_point() else sent.int()
        if sent.numel():
            self._hvd.allreduce_(sent.view(-1), name="fabric.all_reduce", op=self._ops[op])
        if sent is not tensor and not tensor.is_complex():
            tensor.copy_(sent)

    @override
    def average(self, tensor: Tensor) -> None:
        checked_exchange(self, tensor.shape, describe=lambda: [f"{tensor.numel()} gradient values"])
        super().average(tensor)

    @override
    def all_gather(self, tensor: Tensor) -> Tensor:
        if not tensor.numel():
            return tensor.new_empty(self.size, *tensor.shape)
        rows = self._hvd.allgather(as_bytes(tensor.detach()), "fabric.all_gather")
        return rows.view(tensor.dtype).view(self.size, *tensor.shape)

    @override
    def broadcast(self, tensor: Tensor, src: int) -> None:
        if tensor.numel():
            self._hvd.broadcast_(as_bytes(tensor), src, "fabric.broadcast")


@functools.cache  # Horovod is global: two Fabrics share it
def join(device: torch.device) -> Communicator:
    """The communicator of all ranks. Starts Horovod, unless the script has."""
    import horovod.torch as hvd

    hvd.init()
    claim_rank()
    comm = Communicator(HorovodTransport(), device)

    def leave() -> None:
        if hvd.is_initialized() and not exit_hooks.has_failed():
            with comm.call(FINISHED):
                comm.checked_all_gather()

    exit_hooks.at_end(leave)
    return comm
