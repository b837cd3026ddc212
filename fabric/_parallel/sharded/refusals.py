"""Refusing what torch would get wrong in silence when a loop treats sharded parameters as plain ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private
from fabric.errors import UsageError

FULL_PARAMETERS = "`with fabric.full_parameters(model):`"


class OwnHook(partial[Any]):
    """A gradient hook that fabric has put on a shard, and that is meant for the shard alone."""


def users_hooks(shard: Tensor) -> list[Callable[..., Any]]:
    """The other gradient hooks of a shard."""
    return [hook for hook in torch_private.gradient_hooks(shard) if not isinstance(hook, OwnHook)]


def run_users_hooks(shard: Tensor, gradient: Tensor) -> Tensor:
    """The gradient hook of a tensor that stands in for a shard, which autograd would otherwise never reach."""
    for hook in users_hooks(shard):
        if (changed := hook(gradient)) is not None:
            gradient = changed.to(gradient.dtype)
    return gradient


def refuse_direct_gradient(gradient: Tensor) -> None:
    """The hook of a shard. Such a gradient has only this rank's loss in it, and races with FSDP's own reduction."""
    raise UsageError(
        "This loss uses FSDP's shards outside a forward, as a penalty on the weights does, and their gradients would "
        f"not be averaged. Compute that term inside {FULL_PARAMETERS}, or use the optimizer's weight_decay."
    )


def refuse_second_order() -> None:
    """Called in a backward pass. FSDP frees the weights that its graph would need, and DTensor drops terms from it."""
    if torch.is_grad_enabled():
        raise UsageError(
            "A backward pass with create_graph=True, as for a gradient penalty, cannot go through a sharded model. "
            f"Run the forward and autograd.grad inside {FULL_PARAMETERS}, or use strategy='ddp_sharded'."
        )


class DataAssignments:
    """`parameter.data = values` does nothing to a DTensor, but for giving it the other one's empty storage."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {parameter: name for name, parameter in module.named_parameters() if shards.is_sharded(parameter)}
        self._marks = {parameter: self._mark(parameter) for parameter in self._names}

    @staticmethod
    def _mark(parameter: Tensor) -> tuple[torch.UntypedStorage, object, torch.Size]:
        """The shard is known by its `__dict__`, which holds none of its memory. A later shard could get its id."""
        return parameter.untyped_storage(), vars(shards.to_local(parameter)), parameter.shape

    def check(self) -> None:
        """Called before anything reads the shards."""
        for parameter, (storage, shard, shape) in self._marks.items():
            has_same_shard = vars(shards.to_local(parameter)) is shard
            if has_same_shard and parameter.untyped_storage() is storage:
                continue
            self._marks[parameter] = self._mark(parameter)
            if not has_same_shard:  # converted by `Module.to`, or padded by FSDP
                continue
            if parameter.shape != shape:
                raise UsageError(
                    f"{self._names[parameter]!r} is sharded, so it cannot be resized through `.data`. Replace the "
                    "whole layer, or use strategy='ddp_sharded'."
                )
            raise UsageError(  # `parameter.data -= step` would be right, but nothing tells it from the other
                f"{self._names[parameter]!r} is sharded, and torch drops the values that are assigned to its `.data`. "
                f"Make the change inside {FULL_PARAMETERS}, or write p.data.copy_(new) for `p.data = new`, and "
                "p.data.sub_(step) for `p.data -= step`."
            )
