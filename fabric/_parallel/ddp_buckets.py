"""Averaging DDP's buckets, although the ranks may fill them at different moments.

A rank whose backward pass misses a parameter sends that bucket, and all later ones, only when the pass has ended. The
other ranks send theirs in the middle of it. Two rules keep that from mixing up collectives, or from hanging:

- Buckets share no process group with anything else that communicates during the pass, such as batch norm or another
  model's buckets. A job with one model and no batch norm needs no group for that.
- No rank waits for a bucket during the pass. DDP is told that each is done, and the wait comes afterwards.
"""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from fabric._comm.communicator import Communicator
from fabric._core.torch_private import BatchNorm

_GROUPS: weakref.WeakKeyDictionary[Communicator, tuple[list[Any], Any]] = weakref.WeakKeyDictionary()
"""For each job, the process groups that were made for buckets, and the `Buckets` that are alive by their number."""


class Buckets:
    """Those of one DDP."""

    def __init__(self, comm: Communicator, groups: list[Any], number: int, are_gradients: bool) -> None:
        """`are_gradients` is DDP's `gradient_as_bucket_view`. `number` is an index into the job's `groups`."""
        self._comm, self._groups, self._number, self.are_gradients = comm, groups, number, are_gradients
        self._unfinished: list[Callable[[], Any]] = []

    @property
    def process_group(self) -> Any:
        """The group that they are sent on. That changes when a job sets up its second model."""
        return self._groups[self._number] if self._groups else self._comm.process_group

    def send(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP's communication hook, which it calls when a bucket is full."""
        if not self.are_gradients:  # DDP must wait after all, to copy the averages out
            return allreduce_hook(self.process_group, bucket)
        buffer = bucket.buffer()
        if self._comm.uses_shared_memory:  # the cores that reduce are those that compute, so nothing would overlap
            self._unfinished.append(partial(self._comm.average_, buffer))
        else:
            work: Any = dist.all_reduce(buffer.div_(self._comm.size), group=self.process_group, async_op=True)
            self._unfinished.append(work.wait)
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(buffer)
        return done

    def finish(self) -> None:
        """Have each bucket that was sent hold its average. All ranks call this for their models in the same order."""
        while self._unfinished:
            self._unfinished.pop(0)()


def new_buckets(module: nn.Module, comm: Communicator, are_gradients: bool) -> Buckets | None:
    """All ranks call this at set-up. Returns None if the module needs a process group that they cannot make."""
    if comm.size == 1 or (comm.uses_shared_memory and are_gradients):
        return Buckets(comm, [], 0, are_gradients)
    groups, users = _GROUPS.setdefault(comm, ([], weakref.WeakValueDictionary()))
    # The number of a model that is gone on all ranks is used again, so that a sweep does not pile up groups.
    taken: set[int] = set().union(*comm.all_gather_object(set(users)))
    number = next(number for number in itertools.count() if number not in taken)
    if number > 0 or any(isinstance(part, BatchNorm) for part in module.modules()):
        if comm.size < dist.get_world_size():  # only the whole job can make a group
            return None
        while len(groups) <= number:
            groups.append(dist.new_group(timeout=comm.timeout, backend=comm.backend))
    buckets = users[number] = Buckets(comm, groups, number, are_gradients)
    return buckets
