"""Joining a job through torch.distributed.

The default process group is global, so what is built on it is global too: all Fabrics of a process share one watchdog
and one channel for messages. They may differ in device, backend and timeout. A Fabric that the default group does not
suit gets a group of its own, which is created at its first use, so that constructing a Fabric on only some of the
ranks never waits for the rest.
"""

import json
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from fabric._comm.communicator import DEFAULT_TIMEOUT, Communicator
from fabric._comm.transports.base import Transport
from fabric._comm.transports.c10d import C10dTransport
from fabric._comm.transports.gloo_channel import Messages
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric._core.config.ranks import Ranks
from fabric._core.process import exit_hooks
from fabric._core.process.log import logger
from fabric._launch.detect import current_rank, rendezvous
from fabric._launch.detect.cluster import LAUNCH, LOOPBACK, SCRIPTS_GROUP, Cluster, claim_rank, detect
from fabric._launch.detect.cores import cores, thread_share
from fabric.errors import ConfigError, UsageError

if TYPE_CHECKING:
    from fabric._comm.transports.shared_memory import SharedMemory


@dataclass
class _Job:
    """What the Fabrics of this process share."""

    default_group: dist.ProcessGroup
    started_with: tuple[str, timedelta] | None
    """The backend and timeout of the default group, or None if the script started it."""
    messages: Messages
    memory: "SharedMemory | None" = None
    communicators: dict[tuple[torch.device, str, timedelta], Communicator] = field(default_factory=dict)
    pid: int = field(default_factory=os.getpid)
    has_roles: bool = False
    """Whether the ranks run different code, as actors and learners do, and so may construct different Fabrics."""

    def belongs_to_parent(self) -> bool:
        """Whether this process was forked from a rank, whose connections it must leave alone."""
        return self.pid != os.getpid() and self.messages.size > 1


_job: _Job | None = None
_stores: dict[tuple[int, int], dist.Store] = {}  # by process and port; other ranks may need one after the group ends


def find_cluster() -> Cluster | None:
    """The job that a launcher, or the script's own `init_process_group`, has made this process a rank of."""
    if cluster := detect():
        return cluster
    if inherited := detect(inherited=True):  # a rank has started this process
        if current_rank.works_for_its_rank():
            return inherited
        current_rank.set_ranks(Ranks())
    if _job is not None and _job.belongs_to_parent():
        return None
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        from fabric._launch.detect.machine_layout import PartialLayout

        ranks = Ranks.on_node(dist.get_rank(), dist.get_world_size())
        return Cluster(SCRIPTS_GROUP, ranks, partial_layout=PartialLayout())
    return None


def join(cluster: Cluster, device: torch.device, backend: str, timeout: timedelta) -> Communicator:
    """The communicator of all ranks for these settings. Starts the default process group, unless one exists."""
    global _job
    _leave_earlier_job(cluster, backend)
    is_first = _job is None
    if _job is None:
        _job = _start_job(cluster, backend, timeout)
        exit_hooks.at_end(lambda: leave(is_exiting=True))
    job, settings = _job, (device, backend, timeout)
    if settings in job.communicators:
        return job.communicators[settings]

    if is_first and job.started_with is not None and _uses_nccl(device, backend):
        from fabric._comm.join import nccl

        nccl.show_device(device)
    transport: Transport = _c10d_transport(job, device, backend, timeout)
    if device.type != "cpu":
        transport.watchdog.state.eager = False
    if is_first and transport.size > 1:
        _divide_threads(transport, cluster)
    if device.type == "cpu" and transport.size > 1 and cluster.ranks.num_nodes == 1:
        from fabric._comm.transports import shared_memory

        if is_first:
            job.memory = shared_memory.connect(transport)
        if job.memory is not None:
            transport = shared_memory.SharedMemoryTransport(job.memory, transport)
    logger.debug("rank %d of %d is on %s, over %s", transport.rank, transport.size, device, transport.name)
    job.communicators[settings] = Communicator(transport, device, timeout)
    return job.communicators[settings]


def current_job() -> _Job | None:
    """What the Fabrics of this process share, once one has joined."""
    return _job


def ranks_have_roles() -> bool:
    """Whether `roles.join` has been called in this job."""
    return _job is not None and _job.has_roles


def leave(is_exiting: bool = False) -> None:
    """End this rank's part in the job, and destroy the default process group if it was started here."""
    global _job
    job = _job
    if job is None or job.belongs_to_parent():
        return
    _job = None
    job.messages.watchdog.close()
    may_hang = exit_hooks.has_failed() and job.messages.size > 1  # NCCL waits for collectives that will never end
    if job.started_with is not None and job.default_group is dist.group.WORLD and not may_hang:
        gpus = {device for device, backend, _ in job.communicators if _uses_nccl(device, backend)}
        if is_exiting and gpus and job.messages.size > 1:
            from fabric._comm.join import nccl

            nccl.destroy_groups_at_exit(gpus)
        else:
            dist.destroy_process_group()
    from fabric._comm.join import gloo_threads

    gloo_threads.wait_until_idle()


def _uses_nccl(device: torch.device, backend: str) -> bool:
    return device.type == "cuda" and "nccl" in backend


def _leave_earlier_job(cluster: Cluster, backend: str) -> None:
    """Drop what an earlier Fabric has set up, if the new one cannot share it."""
    global _job
    if _job is None:
        return
    size = cluster.ranks.world_size
    if _job.belongs_to_parent():
        if size != _job.messages.size or not current_rank.works_for_its_rank():
            raise UsageError(
                "This process was forked from a rank and has inherited its process group, so it cannot start another. "
                "Use Fabric(devices=1) with the default strategy here, or start the process with the 'spawn' method."
            )
    elif _job.default_group is not dist.group.WORLD:  # the script has destroyed it
        _job.messages.watchdog.stop()
        _job = None
    elif size != _job.messages.size:
        leave()
    elif size == 1 and _job.started_with is not None and _job.started_with[0] != backend:
        leave()  # no other rank depends on it, and other libraries then find a default group that suits the device


def _start_job(cluster: Cluster, backend: str, timeout: timedelta) -> _Job:
    rank, size = cluster.ranks.global_rank, cluster.ranks.world_size
    started_with = None
    if not dist.is_initialized():
        store = launchers_store(cluster, timeout)
        rendezvous.choose_interface(cluster, store)
        store = dist.PrefixStore("torch", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        started_with = (backend, timeout)
    else:
        from fabric._comm.join import scripts_group

        store = scripts_store(cluster, timeout)
        scripts_group.choose_interface(cluster, store)
    claim_rank()
    store = dist.PrefixStore("fabric", store)
    # The watchdog gets a connection of its own, since the main thread may block on this one.
    watchdog_store = store.clone() if size > 1 else None  # type: ignore[attr-defined]
    serves_store = rank == 0 and not cluster.agent_store
    watchdog = CollectiveWatchdog(watchdog_store, rank, range(size), timeout.total_seconds(), serves_store=serves_store)
    if watchdog.monitor is not None:
        watchdog.monitor.agree_on_ctrl_c()
    assert dist.group.WORLD is not None
    return _Job(dist.group.WORLD, started_with, Messages(dist.PrefixStore("messages", store), rank, size, watchdog))


def _c10d_transport(job: _Job, device: torch.device, backend: str, timeout: timedelta) -> C10dTransport:
    """A transport over the default group if that suits the settings, and otherwise over a new group."""
    default_group = job.default_group
    suits = job.started_with == (backend, timeout)
    if job.started_with is None:
        from fabric._comm.join import scripts_group

        if its_backend := scripts_group.backend_for(default_group, device, backend):
            backend = its_backend
            suits = timeout == DEFAULT_TIMEOUT  # the script's own timeout stands, unless the strategy was given one
    if suits:
        return C10dTransport(lambda: dist.group.WORLD or default_group, backend, job.messages, device)

    logger.debug("the default process group does not suit %s, %s and %s; using another", device, backend, timeout)
    return C10dTransport(lambda: dist.new_group(backend=backend, timeout=timeout), backend, job.messages, device)


def launchers_store(cluster: Cluster, timeout: timedelta) -> dist.Store:
    """Connect to the job's store, or serve it, and wait until all ranks have."""
    ranks = cluster.ranks
    if ranks.world_size == 1:
        return dist.HashStore()
    if cluster.address is None or cluster.port is None:
        raise ConfigError(
            f"This {cluster.launcher} job has no rendezvous address. Set MASTER_ADDR to the first machine and "
            "MASTER_PORT to a free port, on every rank (for Open MPI: -x MASTER_ADDR -x MASTER_PORT)."
        )
    one_machine = ranks.num_nodes == 1 and cluster.partial_layout is None
    address = LOOPBACK if one_machine and not cluster.agent_store else cluster.address
    serve = ranks.global_rank == 0 and not cluster.agent_store
    logger.debug("rank %d, started by %s, joins at %s:%d", ranks.global_rank, cluster.launcher, address, cluster.port)
    key = (os.getpid(), cluster.port)
    if key not in _stores:
        _stores[key] = rendezvous.open_store(address, cluster.port, serve, one_machine, timeout)
    return rendezvous.rendezvous(_stores[key], cluster, timeout)


def scripts_store(cluster: Cluster, timeout: timedelta) -> dist.Store:
    """A new part of the store of the script's own process group, once all ranks have asked for it."""
    from fabric._comm.join import scripts_group

    if (server := scripts_group.tcp_store()) is not None:
        _stores.setdefault((os.getpid(), server.port), server)  # it holds the port, even after its group has gone
    return scripts_group.new_store(cluster, timeout)


def _divide_threads(transport: Transport, cluster: Cluster) -> None:
    """Divide the cores among the ranks that share them, if the launcher has not set OMP_NUM_THREADS."""
    ranks, own_cores = cluster.ranks, cores()
    own = {"node": ranks.node_rank, "cores": list(own_cores), "threads": torch.get_num_threads()}
    everyone = [json.loads(message) for message in transport.channel.exchange(json.dumps(own).encode())]
    # srun and mpirun may have bound each rank to cores of its own.
    sharing = [other for other in everyone if other["node"] == ranks.node_rank and own_cores & set(other["cores"])]
    threads = thread_share(len(sharing))
    if threads is None:
        return
    if cluster.launcher == LAUNCH and ranks.local_rank == 0 and ranks.local_size > 1:
        # This process started the others, with their share. They have run the same script, which may have changed it.
        torch.set_num_threads(everyone[ranks.global_rank + 1]["threads"])
    else:
        torch.set_num_threads(min(threads, torch.get_num_threads()))
