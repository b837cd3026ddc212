"""Joining a job whose ranks run different code, as actors and learners do, through Lightning's `TorchCollective`."""

import torch
import torch.distributed as dist

from fabric._comm.communicator import DEFAULT_TIMEOUT
from fabric._comm.join import group
from fabric._comm.join.layout import with_true_layout
from fabric._comm.transports.c10d import backend_of


def join() -> None:
    """Join the job of the default process group now, so that no later Fabric waits for the other ranks."""
    job, world = group.current_job(), dist.group.WORLD
    assert world is not None
    if (job is None or job.default_group is not world) and (cluster := group.find_cluster()):
        group.join(with_true_layout(cluster, DEFAULT_TIMEOUT), torch.device("cpu"), backend_of(world), DEFAULT_TIMEOUT)
    if (job := group.current_job()) is not None and job.default_group is world:
        job.has_roles = True
