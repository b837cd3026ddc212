"""Sending each token to the ranks that hold its experts, and bringing the results back. Gradients go the other way."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._comm.group_collectives import GroupCollectives
from fabric.errors import UsageError


class Routes:
    """Where the rows of one forward go. A row is one token for one of its experts.

    Args:
        indices: Of shape (tokens, k), the experts that each of this rank's tokens has chosen.
        num_experts: How many the layer has. Each rank of `group` holds an equal run of them.
        group: The ranks along the expert axis.
    """

    def __init__(self, indices: Tensor, num_experts: int, group: GroupCollectives) -> None:
        self._group, (self._tokens, self._k) = group, indices.shape
        experts = indices.flatten().long()
        self._order = experts.argsort(stable=True)
        # `bincount` would wait for the device. The last count is that of indices which name no expert.
        bins = torch.where((experts >= 0) & (experts < num_experts), experts, num_experts)
        counts = bins.new_zeros(num_experts + 1).scatter_add_(0, bins, torch.ones_like(bins))
        own, arriving = num_experts // group.size, counts.new_empty(num_experts)
        group.all_to_all(arriving, counts[:-1])
        on_host = torch.cat([counts[:-1], arriving, counts[-1:]]).cpu()  # the layer's one wait for the device
        sent, received = on_host[:-1].view(2, group.size, own)
        if invalid := int(on_host[-1]):
            raise UsageError(
                f"The router has chosen {invalid} expert(s) outside 0 to {num_experts - 1}. To drop a token, keep a "
                "valid index and give it the weight 0."
            )
        self._sent, self._received = sent.sum(1).tolist(), received.sum(1).tolist()
        self.sizes: list[int] = received.sum(0).tolist()
        """How many rows arrive for each of this rank's experts."""
        own_experts = torch.arange(own, device=indices.device).repeat(group.size)
        self.experts = own_experts.repeat_interleave(arriving, output_size=sum(self._received))
        """For each row that arrives, which of this rank's experts it is for."""

    def send(self, tokens: Tensor) -> Tensor:
        """The rows of all ranks for this rank's experts."""
        # No row is selected twice, so the gradient is summed in a fixed order.
        rows = tokens.repeat_interleave(self._k, dim=0).index_select(0, self._order)
        return all_to_all(rows, self._sent, self._received, self._group)

    def bring_back(self, rows: Tensor) -> Tensor:
        """From the results for the rows that arrived, those of this rank's tokens, as (tokens, k, features)."""
        rows = all_to_all(rows, self._received, self._sent, self._group)
        return torch.empty_like(rows).index_copy_(0, self._order, rows).unflatten(0, (self._tokens, self._k))


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: GroupCollectives) -> Tensor:
    """Send each rank its number of the rows, in order, and concatenate those that arrive."""
    return _AllToAll.apply(rows, sent, received, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: GroupCollectives) -> Tensor:
        ctx.reverse = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        group.all_to_all(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradients[0], *ctx.reverse), None, None, None
