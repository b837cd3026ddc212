"""Joining a job whose script has called `init_process_group` itself."""

from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from fabric._comm.transports.c10d import backend_of, backends_by_device
from fabric._comm.watchdog.guarded_store import tcp_store_under
from fabric._core.tensors import torch_private
from fabric._launch.detect import rendezvous
from fabric._launch.detect.cluster import Cluster
from fabric.errors import ConfigError


def tcp_store() -> dist.TCPStore | None:
    """The store of the script's group, unless its ranks have met through a file."""
    return tcp_store_under(torch_private.default_store())


def new_store(cluster: Cluster, timeout: timedelta) -> dist.Store:
    """A new part of the store of the script's group, once all ranks have asked for it."""
    if dist.get_world_size() != cluster.ranks.world_size:
        raise ConfigError(
            f"The script's own process group has {dist.get_world_size()} rank(s), but this Fabric is for "
            f"{cluster.ranks.world_size}. Give it as many devices, or leave init_process_group() to the Fabric."
        )
    return rendezvous.rendezvous(dist.PrefixStore("fabric", torch_private.default_store()), cluster, timeout)


def choose_interface(cluster: Cluster, store: dist.Store) -> None:
    """NCCL finds an interface between machines by itself, but fabric's messages go through gloo."""
    if cluster.ranks.num_nodes > 1:
        server = tcp_store()
        rendezvous.choose_interface(
            replace(cluster, address=cluster.address or (server.host if server else None)), store
        )


def backend_for(group: dist.ProcessGroup, device: torch.device, wanted: str) -> str | None:
    """The backend of the script's group, if that can carry the device's tensors and will do in place of `wanted`."""
    its_backend = backends_by_device(group).get(device.type)
    # The script's choice of backend stands, unless the strategy was given one that is not the device's usual one.
    usual_backend = dist.Backend.default_device_backend_map.get(device.type)
    will_do = wanted == backend_of(group) or (its_backend is not None and wanted in (its_backend, usual_backend))
    return backend_of(group) if will_do else None
