"""FSDP's all-gathers and reduce-scatters for CPU ranks on one machine: over shared memory, in buffers that are reused.

FSDP allocates a buffer of a whole block's size for each of them. A device's allocator caches those. On the CPU each
would cost its page faults again, and leave a hole in the heap that the process never gives back.

The all-reduce between the replicas of a hybrid mesh stays on gloo, since FSDP offers no way to replace it.
"""

import math
import mmap
import weakref
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors import torch_private
from fabric._parallel.sharded.heap import HeapTrimmer
from fabric.errors import ConfigError

_LARGE_BYTES = 2**20  # the heap serves smaller buffers well enough


def use_shared_memory(units: Iterable[Any], comm: Communicator) -> None:
    """Give one model's units these collectives, unless the user has given them others."""
    traffic = _Traffic(comm)
    for unit in units:
        if torch_private.fsdp_has_default_collectives(unit):
            unit.set_custom_all_gather(_AllGather(traffic))
            unit.set_custom_reduce_scatter(_ReduceScatter(traffic))


class _Traffic:
    """What the units of one model share."""

    def __init__(self, comm: Communicator) -> None:
        self.collectives = cache(partial(GroupCollectives, comm))
        """Those of a process group. Its ranks first ask in the same collective."""
        self._loans: dict[mmap.mmap, weakref.ref[memoryview]] = {}
        """Each block of memory, and the view of it that a tensor's storage keeps alive."""
        self._heap = HeapTrimmer()

    def buffer(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An empty tensor. A large one's memory is used again once it and all its views have gone."""
        count = math.prod(size)
        nbytes = count * dtype.itemsize
        if nbytes < _LARGE_BYTES:
            return torch.empty(size, dtype=dtype, device="cpu")
        self._heap.trim_if_grown()
        block = self._free_block(nbytes)
        loan = memoryview(block)
        self._loans[block] = weakref.ref(loan)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(size)

    def _free_block(self, nbytes: int) -> mmap.mmap:
        """The smallest that is large enough. A new one replaces the others, so there are as few as were ever in use."""
        free = [block for block, loan in self._loans.items() if loan() is None]
        if large_enough := [block for block in free if len(block) >= nbytes]:
            return min(large_enough, key=len)
        for block in free:
            del self._loans[block]
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)


class _AllGather:
    """For `set_custom_all_gather`."""

    def __init__(self, traffic: _Traffic) -> None:
        self._traffic = traffic

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._traffic.buffer(size, dtype)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        self._traffic.collectives(group).all_gather(output_tensor, input_tensor)


class _ReduceScatter:
    """For `set_custom_reduce_scatter`."""

    def __init__(self, traffic: _Traffic) -> None:
        self._traffic, self._has_input = traffic, False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input and then for the output, which lives on as the shards' `.grad`."""
        self._has_input = not self._has_input
        return self._traffic.buffer(size, dtype) if self._has_input else torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        self._has_input = False
        if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            raise ConfigError(
                "On the CPU, FSDP cannot scale gradients while it reduces them. With set_gradient_divide_factor(), "
                "also call set_force_sum_reduction_for_comms(True)."
            )
        collectives = self._traffic.collectives(group)
        collectives.reduce_scatter(output_tensor, input_tensor, "mean" if op == dist.ReduceOp.AVG else "sum")
