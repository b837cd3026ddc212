"""Averaging DDP's buckets, although the ranks may fill them at different moments.

A rank whose backward pass misses a parameter fills that bucket, and all later ones, only when the pass has ended. The
other ranks fill theirs in the middle of it. Three rules keep that from mixing up collectives, or from hanging:

- All ranks send buckets in one order: first those of the model that was set up last. Others are held back until then.
- No rank waits for a bucket during the pass. DDP is told that each is done, and the wait comes afterwards.
- Batch norm communicates during the pass too, as may a `gather` between two models. So a job that has batch norm, or
  several models, has a process group for the buckets alone.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.tensors.torch_private import BatchNorm


@dataclass
class _Job:
    """What the models of one job have in common."""

    models: int = 0
    own_group: Any = None
    expected: "weakref.WeakSet[Buckets]" = field(default_factory=weakref.WeakSet)
    """Those that the next backward pass may fill, until they have all been sent."""


_JOBS: weakref.WeakKeyDictionary[Communicator, _Job] = weakref.WeakKeyDictionary()


class Buckets:
    """Those of one DDP."""

    def __init__(self, comm: Communicator, job: _Job) -> None:
        self._comm, self._job, self._number = comm, job, job.models
        self._held: list[Tensor] = []
        self._under_way: list[Any] = []
        self._sizes: dict[torch.UntypedStorage, int] = {}
        """The memory of each bucket that has been filled, with its bytes."""

    @property
    def process_group(self) -> Any:
        """The group that they are sent on. A later set-up may change it."""
        return self._job.own_group or self._comm.process_group

    def expect(self) -> None:
        """Called before a backward pass that DDP may reduce."""
        self._job.expected.add(self)

    def on_full(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """DDP's communication hook."""
        buffer = bucket.buffer()
        self._held.append(buffer)
        if not buffer.is_sparse:
            self._sizes[buffer.untyped_storage()] = buffer.untyped_storage().nbytes()
        if not any(other._number > self._number for other in self._job.expected):
            self.send(is_last=bucket.is_last())
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(buffer)
        return done

    def send(self, is_last: bool) -> None:
        """Begin to average the full buckets. In shared memory nothing would overlap, so `finish` does all the work."""
        while self._held and not self._comm.uses_shared_memory:
            buffer = self._held.pop(0).div_(self._comm.size)
            self._under_way.append(dist.all_reduce(buffer, group=self.process_group, async_op=True))
        if is_last:
            self.withdraw()

    def finish(self) -> None:
        """Have each bucket hold its average. Called once all the models of the pass have sent theirs."""
        while self._under_way:
            self._under_way.pop(0).wait()
        while self._held:
            self._comm.average_(self._held.pop(0))

    def free_memory(self) -> None:
        """Called once the averages have been copied out, so that only a backward pass holds the gradients twice."""
        for storage in self._sizes:
            storage.resize_(0)

    def allocate_memory(self) -> None:
        """Undo `free_memory`, before DDP fills the buckets again."""
        for storage, size in self._sizes.items():
            if not storage.nbytes():
                storage.resize_(size)

    def withdraw(self) -> None:
        """Undo `expect`, so that no other model holds its buckets back for these."""
        self._job.expected.discard(self)


def new_buckets(module: nn.Module, comm: Communicator) -> Buckets | None:
    """All ranks call this at set-up. Returns None if the module's buckets could not keep the rules."""
    job = _JOBS.setdefault(comm, _Job())
    needs_group = job.models > 0 or any(isinstance(part, BatchNorm) for part in module.modules())
    uses_group = comm.size > 1 and not comm.uses_shared_memory
    if needs_group and uses_group and job.own_group is None:
        if comm.size < dist.get_world_size():  # only the whole job can make a group
            return None
        job.own_group = dist.new_group(timeout=comm.timeout, backend=comm.backend)
        # NCCL connects at the first collective, and blocks until all ranks are there.
        dist.all_reduce(torch.zeros(1, device=comm.device), group=job.own_group)
    job.models += 1
    return Buckets(comm, job)
