"""A job of any size in one process. This is its rank 0, and every other rank says what this one says."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override

from fabric import _job, _resolve
from fabric._comm.communicator import Communicator
from fabric._comm.join import group
from fabric._comm.transports import subgroups
from fabric._comm.transports.base import Channel
from fabric._comm.transports.c10d import C10dTransport
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric._core.config.ranks import Ranks
from fabric._core.config.settings import Config, Devices, device_count
from fabric._data.streams.source import StreamSource
from fabric._estimate.patching import around, do_nothing, replace
from fabric._estimate.tensors.storages import GPU
from fabric._estimate.torch_private import FAKE_BACKEND
from fabric._launch.detect import job_identity
from fabric._launch.detect.cluster import FABRIC_RUN, LOOPBACK, Cluster
from fabric._launch.start import from_script
from fabric._parallel.context.position_check import PositionCheck
from fabric.accelerators import Accelerator, CPUAccelerator
from fabric.errors import ConfigError


class _GPUs(CPUAccelerator):
    """As many GPUs as are asked for."""

    name = "cuda"
    backend = FAKE_BACKEND

    @override
    def devices(self, wanted: Devices) -> list[torch.device]:
        return [GPU] * max(device_count(wanted), 1)


class _Echo(Channel):
    def __init__(self, size: int) -> None:
        super().__init__(0, size, CollectiveWatchdog())

    @override
    def exchange(self, message: bytes) -> list[bytes]:
        return [message] * self.size

    @override
    def background(self) -> Channel:
        return _Echo(self.size)


class _EchoTransport(C10dTransport):
    def __init__(self, members: Any, *_: Any) -> None:
        super().__init__(lambda: members, FAKE_BACKEND, _Echo(members.size()), GPU)

    @override
    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        super().all_reduce(tensor, op)
        if op == "sum" and tensor.dtype != torch.bool:
            tensor.mul_(self.size)


def install(config: Config) -> None:
    """Make this process look as `fabric run` would have started it."""
    cluster = _cluster(device_count(config.devices or 1), config.num_nodes or 1)
    os.environ.update(cluster.environment() | config.environment() | job_identity.environment(job_identity.new()))
    replace(_resolve, "accelerator_named", _accelerator_named)
    replace(_job, "spawns", lambda strategy: False)
    replace(from_script, "start_others", _cluster)
    replace(group, "join", _join)
    replace(subgroups, "transport_for", _EchoTransport)
    around(dist, "init_process_group", _init_process_group)
    around(dist, "new_group", _new_group)
    replace(PositionCheck, "run", do_nothing)  # it compares the values of several forward passes
    replace(StreamSource, "compare_ranks", do_nothing)  # it waits for the other ranks' first batches


def _cluster(local_size: int, num_nodes: int) -> Cluster:
    return Cluster(FABRIC_RUN, Ranks.on_node(0, local_size, 0, num_nodes), LOOPBACK)


def _accelerator_named(name: str | None) -> Accelerator:
    if name in ("tpu", "xla"):
        raise ConfigError(f"accelerator={name!r} cannot be estimated, since its compiler plans the memory. Use 'cuda'.")
    return _GPUs()


def _join(cluster: Cluster, device: torch.device, backend: str, timeout: timedelta) -> Communicator:
    dist.init_process_group(world_size=cluster.ranks.world_size)
    return Communicator(_EchoTransport(dist.group.WORLD), device, timeout)


def _init_process_group(start: Any, *args: Any, world_size: int = -1, **kwargs: Any) -> None:
    if not dist.is_initialized():
        size = world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])
        start(FAKE_BACKEND, store=dist.HashStore(), rank=0, world_size=size)


def _new_group(new_group: Any, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A real backend would wait for the other ranks."""
    return new_group(ranks, backend=FAKE_BACKEND)
