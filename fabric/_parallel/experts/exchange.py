"""Moving rows among ranks, and their gradients back.

`Routes` sends each token to the ranks that hold its experts, and brings the results home. Tensor partners have the
same tokens, so each takes `own_rows` of them first, and they join their results with `all_rows`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric.errors import UsageError


class Routes:
    """Where the rows of one forward go. A row is one token for one of its experts.

    Args:
        indices: Of shape (tokens, k), the experts that each of this rank's tokens has chosen.
        num_experts: How many the layer has. Each rank of `comm` holds an equal run of them.
        comm: The ranks along the expert axis.
    """

    def __init__(self, indices: Tensor, num_experts: int, comm: Communicator) -> None:
        self._comm, (self._tokens, self._k) = comm, indices.shape
        experts = indices.flatten().long()
        self._order = experts.argsort(stable=True)
        # `bincount` would wait for the device. The last count is that of indices which name no expert.
        bins = torch.where((experts >= 0) & (experts < num_experts), experts, num_experts)
        counts = bins.new_zeros(num_experts + 1).scatter_add_(0, bins, torch.ones_like(bins))
        own = num_experts // comm.size
        arriving = all_to_all(counts[:-1], [own] * comm.size, [own] * comm.size, comm)
        by_rank = torch.cat([counts[:-1], arriving]).view(-1, own).sum(1)
        *sizes, invalid = torch.cat([by_rank, counts[-1:]]).tolist()  # the layer's one wait for the device
        if invalid:
            raise UsageError(
                f"The router has chosen {invalid} expert(s) outside 0 to {num_experts - 1}. To drop a token, keep a "
                "valid index and give it the weight 0."
            )
        self._sent, self._received = sizes[: comm.size], sizes[comm.size :]
        own_experts = torch.arange(own, device=indices.device).repeat(comm.size)
        self.experts = own_experts.repeat_interleave(arriving, output_size=sum(self._received))
        """For each row that arrives, which of this rank's experts it is for."""

    def send(self, tokens: Tensor) -> Tensor:
        """The rows of all ranks for this rank's experts."""
        # No row is selected twice, so the gradient is summed in a fixed order.
        rows = tokens.repeat_interleave(self._k, dim=0).index_select(0, self._order)
        return all_to_all(rows, self._sent, self._received, self._comm)

    def bring_back(self, rows: Tensor) -> Tensor:
        """From the results for the rows that arrived, those of this rank's tokens, as (tokens, k, features)."""
        rows = all_to_all(rows, self._received, self._sent, self._comm)
        return torch.empty_like(rows).index_copy_(0, self._order, rows).unflatten(0, (self._tokens, self._k))


def all_to_all(rows: Tensor, sent: list[int], received: list[int], comm: Communicator) -> Tensor:
    """Send each rank its number of the rows, in order, and concatenate those that arrive."""
    return _AllToAll.apply(rows, sent, received, comm)


def own_rows(rows: Tensor, comm: Communicator) -> Tensor:
    """This rank's part of rows that all ranks have. Each of them gets the whole gradient."""
    return rows if comm.size == 1 else _OwnRows.apply(rows, comm)


def all_rows(part: Tensor, count: int, comm: Communicator) -> Tensor:
    """The reverse of `own_rows`, for `count` rows in all."""
    return part if comm.size == 1 else _AllRows.apply(part, count, comm)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], comm: Communicator) -> Tensor:
        ctx.reverse = received, sent, comm
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with comm.waiting():
            dist.all_to_all_single(result, rows.contiguous(), received, sent, group=comm.process_group)
        return result

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradients[0], *ctx.reverse), None, None, None


class _OwnRows(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, rows: Tensor, comm: Communicator) -> Tensor:
        ctx.reverse = len(rows), comm
        length = _longest_part(len(rows), comm)
        return rows[comm.rank * length : (comm.rank + 1) * length].clone()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_rows(gradients[0], *ctx.reverse), None


class _AllRows(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, part: Tensor, count: int, comm: Communicator) -> Tensor:
        ctx.comm = comm
        if missing := _longest_part(count, comm) - len(part):
            part = torch.cat([part, part.new_zeros(missing, *part.shape[1:])])
        return comm.all_gather_tensor(part.contiguous()).flatten(0, 1)[:count].clone()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return own_rows(gradients[0], ctx.comm), None, None


def _longest_part(count: int, comm: Communicator) -> int:
    return -(-count // comm.size)
