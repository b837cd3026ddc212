"""The full-size gradients that FSDP holds back under `no_backward_sync`, if the strategy has `accumulate_unsharded`.

`zero_grad()` cannot reach those, so each shard's `.grad` is a placeholder that it can clear in their place. The zeros
of a placeholder are negative. They add nothing to a gradient, and stay negative if they are scaled or clamped, so that
only clearing leaves no bit set.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric.errors import UsageError


class UnshardedAccumulation:
    """The gradients that are held back for one model, given FSDP's records of its parameters."""

    def __init__(self, records: Iterable[Any]) -> None:
        self._records = list(records)
        self._placeholders: dict[Any, tuple[Tensor, int]] = {}
        """For each parameter whose gradient is held back, its `.grad` and that tensor's version."""

    def add_placeholders(self) -> None:
        """Called after each backward pass that has not reduced."""
        for record in filter(torch_private.fsdp_unreduced_grads, self._records):
            parameter = record.sharded_param
            if parameter.grad is None:
                parameter.grad = torch.full_like(parameter, -0.0)
            elif record not in self._placeholders:
                values = shards.to_local(parameter.grad).data
                values.masked_fill_(values == 0, -0.0)
            self._placeholders[record] = parameter.grad, torch_private.version(parameter.grad)

    def forget_placeholders(self) -> None:
        """Called at each step."""
        self._placeholders = {}

    def follow_zero_grad(self) -> None:
        """Drop the gradients whose placeholders have been cleared."""
        for record, (placeholder, version) in list(self._placeholders.items()):
            grad = record.sharded_param.grad
            if grad is placeholder and torch_private.version(placeholder) == version:
                continue
            is_held_back = bool(torch_private.fsdp_unreduced_grads(record))
            if is_held_back and grad is not None and _has_any_bit_set(shards.to_local(grad)):
                raise UsageError(
                    "`.grad` was changed while accumulate_unsharded held the gradients back, and the change cannot "
                    "reach them. Edit gradients after the last micro-batch, or leave out accumulate_unsharded."
                )
            torch_private.fsdp_drop_unreduced_grads(record)
            del self._placeholders[record]

    def unreduced_grads(self) -> dict[Tensor, list[Tensor]]:
        """See `GradSync.unreduced_grads`."""
        self.follow_zero_grad()
        found = {record.sharded_param: torch_private.fsdp_unreduced_grads(record) for record in self._placeholders}
        return {shard: grads for shard, grads in found.items() if grads}


def _has_any_bit_set(values: Tensor) -> bool:
    return bool(((values != 0) | values.signbit()).any())
