"""The transport for a process group of some ranks, such as a mesh's axis. It has shared memory if the job has."""

from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from fabric._comm.transports.base import LocalTransport, Transport
from fabric._comm.transports.c10d import C10dTransport, backend_of, backends_by_device
from fabric._comm.transports.gloo_channel import Messages
from fabric._comm.transports.shared_memory import SharedMemoryTransport, connect
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric.errors import UsageError

_FIRST_CALL = "the first collective of a group"


def transport_for(group: Any, job: Transport, timeout: float) -> Transport:
    """The transport of a group that this rank is in, which may be `job`. The first call waits for its other ranks."""
    _refuse_other_arguments(group)
    if isinstance(job, LocalTransport):
        return job
    c10d = job.fallback if isinstance(job, SharedMemoryTransport) else job
    if not (isinstance(c10d, C10dTransport) and isinstance(c10d.channel, Messages)):
        raise UsageError(f"group={group!r} cannot be used over {job.name}. Leave it out to use all ranks.")
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group={group!r} is not a process group that this rank is in. Only its ranks may call.")
    if group is c10d.known_group:
        return job
    transport = C10dTransport(lambda: group, backend_of(group), _channel_for(group, c10d.channel, timeout), c10d.device)
    if not isinstance(job, SharedMemoryTransport) or group.size() == 1 or "cpu" not in backends_by_device(group):
        return transport
    if group not in job.memory.subgroups:
        with transport.watchdog.call(_FIRST_CALL):
            job.memory.subgroups[group] = connect(transport)
    memory = job.memory.subgroups[group]
    if memory is None:
        return transport
    memory.spin_seconds = job.memory.spin_seconds  # the job's other ranks need cores too
    return SharedMemoryTransport(memory, transport)


def _refuse_other_arguments(group: Any) -> None:
    """These mistakes are errors in one process too."""
    if isinstance(group, str | dist.ReduceOp | dist.ReduceOp.RedOpType):
        raise UsageError(
            f"group={group!r} is not a process group. The second argument is the group, so name the operation: "
            f"fabric.all_reduce(data, reduce_op={group!r})."
        )
    if not isinstance(group, Hashable):
        raise UsageError(
            f"group={group!r} is not a process group. Make one on all ranks with torch.distributed.new_group()."
        )


def _channel_for(group: dist.ProcessGroup, job: Messages, timeout: float) -> Messages:
    if group not in job.subgroups:
        name, members = group.group_name, dist.get_process_group_ranks(group)
        store = dist.PrefixStore(f"group/{name}", job.store)
        watchdog = CollectiveWatchdog(None, dist.get_rank(), members, timeout, parent=job.watchdog, group_name=name)
        with watchdog.call(_FIRST_CALL):
            job.subgroups[group] = Messages(store, group.rank(), group.size(), watchdog)
    return job.subgroups[group]
