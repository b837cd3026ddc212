"""The collectives inside a sharded model's forward and backward passes, for the ranks of one process group.

CPU ranks on one machine use shared memory. There every wait has the strategy's limit, and ranks that bring different
operations or lengths get an error. All other ranks make torch.distributed's own call, and nothing else.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._comm.transports import c10d, shared_scatter
from fabric._comm.transports.shared_memory import SharedMemoryTransport
from fabric._core.tensors import torch_private

_NO_NEW_CALL = nullcontext()
_reduce_scatter_tensor = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # renamed in newer torch


class GroupCollectives:
    """The group's ranks construct this together. Tensors must be contiguous, and autograd sees nothing.

    The compiler cannot trace these methods. Call them from a custom operator, or outside compiled code.

    Args:
        job: The communicator of all ranks.
        group: A process group that this rank is in, such as `device_mesh.get_group("tensor")`.
    """

    def __init__(self, job: Communicator, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._job = job
        self._comm = job.for_group(group) if job.uses_shared_memory and self.size > 1 else job.for_this_rank()
        transport = self._comm.transport
        self._shared = transport if isinstance(transport, SharedMemoryTransport) else None
        self.uses_shared_memory = self._shared is not None

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupCollectives":
        """A copy of a model talks to the same ranks."""
        return self

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        """Reduce in place. `op` is "sum", "product", "min" or "max"."""
        if self._shared is None:
            dist.all_reduce(tensor, c10d.OPS[op], self.group)
            return
        with self._call("all_reduce"):
            self._shared.all_reduce(tensor.data, op)

    def all_gather(self, output: Tensor, tensor: Tensor) -> None:
        """Fill `output` with the ranks' tensors, one after another. `tensor` may be this rank's part of `output`."""
        if self._shared is None:
            c10d.all_gather_into_tensor(output.view(-1), tensor.view(-1), self.group)
            return
        with self._call("all_gather"):
            self._shared.all_gather_into(output.data, tensor.data)

    def reduce_scatter(self, output: Tensor, tensor: Tensor, op: Literal["sum", "mean"] = "sum") -> None:
        """Divide `tensor` into an equal part for each rank, and reduce the ranks' parts for this one into `output`."""
        if self._shared is None:
            reduce_op = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM
            _reduce_scatter_tensor(output.view(-1), tensor.view(-1), reduce_op, self.group)
            return
        with self._call("reduce_scatter"):
            shared_scatter.reduce_scatter(self._shared.memory, output.data, tensor.data, op == "mean")

    def all_to_all(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int] | None = None,
        input_splits: Sequence[int] | None = None,
    ) -> None:
        """As torch's `all_to_all_single`: the splits count rows of axis 0, and without them all parts are equal."""
        if self._shared is None:
            dist.all_to_all_single(output, tensor, output_splits, input_splits, self.group)
            return
        with self._call("all_to_all"):
            shared_scatter.all_to_all(self._shared, output.data, tensor.data, output_splits, input_splits)

    def _call(self, name: str) -> AbstractContextManager[None]:
        """A wait takes its limit and its name from a call. Usually the model's forward or backward is that call."""
        if self._job.watchdog.log.is_in_call:
            return _NO_NEW_CALL
        if torch_private.is_inside_backward():
            return self._job.call_in_pass("backward")
        return self._comm.call(f"a sharded layer's {name}")
