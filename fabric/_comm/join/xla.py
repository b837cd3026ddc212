"""The transport between XLA replicas: XLA's all-reduce for tensors, and gloo on the host for messages.

XLA records a collective in a graph, and runs it only when that graph is cut. If one rank alone read the result, it
would run the collective alone, and hang. So the graph is cut after each collective, except within a training step,
whose end cuts it anyway.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._comm.transports.base import Transport
from fabric._comm.transports.gloo_channel import Messages
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric._launch.detect import rendezvous
from fabric._launch.detect.cluster import LOOPBACK, Cluster, claim_rank
from fabric.accelerators.xla import XLAAccelerator, device_kind

POD_PORT = 29401
"""Where the first machine of a pod serves the store."""
_WITHIN_A_STEP = ("backward", "optimizer.step")


def join(cluster: Cluster, accelerator: XLAAccelerator, device: torch.device, timeout: timedelta) -> Communicator:
    """The communicator of all replicas. Each replica calls this on its own thread, and closes the result."""
    ranks = cluster.ranks
    serves_store = ranks.node_rank == 0 and ranks.local_rank == 0
    address, port = cluster.address or LOOPBACK, cluster.port or POD_PORT
    store = rendezvous.open_store(address, port, serves_store, ranks.num_nodes == 1, timeout)
    rendezvous.choose_interface(cluster, store)
    watchdog = CollectiveWatchdog(
        store.clone(),  # type: ignore[attr-defined]
        ranks.global_rank,
        range(ranks.world_size),
        timeout.total_seconds(),
        serves_store=serves_store,
    )
    watchdog.state.eager = False
    messages = Messages(dist.PrefixStore("messages", store), ranks.global_rank, ranks.world_size, watchdog)
    claim_rank()
    return Communicator(XLATransport(accelerator, device, messages), device, timeout)


class XLATransport(Transport):
    """Builds every collective from an all-reduce. The rank enters as a tensor, so all ranks compile the same graph."""

    name = "XLA"

    def __init__(self, accelerator: XLAAccelerator, device: torch.device, messages: Messages) -> None:
        super().__init__(messages)
        self._accelerator, self._device = accelerator, device
        self._own_row = (torch.arange(self.size) == self.rank).to(device)
        self._recorded_at = -1
        """How many graphs had been cut when the latest collective was recorded."""

    @override
    def flush_graph(self) -> None:
        if self._recorded_at == self._accelerator.cuts:
            self._accelerator.end_step()

    @override
    def all_reduce(self, tensor: Tensor, op: str) -> None:
        tensor.copy_(self._reduced(tensor.to(self._device), op))

    @override
    def all_gather(self, tensor: Tensor) -> Tensor:
        own = tensor.to(self._device).reshape(1, -1)
        rows = self._reduced(torch.where(self._own_row[:, None], own, own.new_zeros(())), "sum")
        return rows.view(self.size, *tensor.shape).to(tensor.device)

    @override
    def broadcast(self, tensor: Tensor, src: int) -> None:
        own = tensor.to(self._device)
        tensor.copy_(self._reduced(torch.where(self._own_row[src], own, own.new_zeros(())), "sum"))

    def _reduced(self, tensor: Tensor, op: str) -> Tensor:
        import torch_xla.core.xla_model as xm

        if not tensor.numel():
            return tensor
        flat = tensor.reshape(-1)
        if tensor.element_size() < 4 and not tensor.is_floating_point():
            flat = flat.int()
        elif tensor.dtype == torch.bfloat16 and device_kind() == "CPU":  # whose runtime cannot reduce it
            flat = flat.float()
        result = xm.all_reduce("mul" if op == "product" else op, flat)
        self._recorded_at = self._accelerator.cuts
        if self.watchdog.current.name not in _WITHIN_A_STEP:
            self.flush_graph()
        return result.view(tensor.shape).to(tensor.dtype)
