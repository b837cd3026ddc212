"""Refusing what torch would get wrong in silence when a loop treats sharded parameters as plain ones."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors import graphs, shards, torch_private, tree
from fabric._core.tensors.shard_errors import FULL_PARAMETERS
from fabric._parallel.unwrap import is_defined_in
from fabric.errors import UsageError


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


def refuse_direct_gradient(gradient: Tensor | None) -> None:
    """The hook of a shard. Such a gradient has only this rank's loss in it, and races with FSDP's own reduction.

    That would be right for a penalty that is the same on all ranks. But nothing here tells such a penalty from
    `hidden @ head.weight.full_tensor().T`, whose gradient would lack the other ranks' samples.
    """
    if gradient is not None:  # `_ShardLink` gives None
        raise UsageError(
            "This loss uses FSDP's shards outside a forward, as a penalty on the weights does, and their gradients "
            f"would not be averaged. Compute that term inside {FULL_PARAMETERS}, where it needs no .full_tensor(), or "
            "use the optimizer's weight_decay."
        )


def refusing_autograd_grad(arguments: Any, unit_shards: Iterable[Tensor]) -> Any:
    """A unit's arguments, changed so that `autograd.grad` raises if it is asked for the unit's shards.

    Only their gathered copies are in the graph, so `allow_unused=True` would give None for each, without running any
    hook. Here one shard is linked into the graph, at an input that has a gradient.
    """
    inputs = graphs.differentiable(arguments)
    trained = (shard for shard in unit_shards if shard.requires_grad and not _is_hooked_by_user(shard))
    if not inputs or (shard := next(trained, None)) is None:
        return arguments
    linked = _ShardLink.apply(inputs[0], shard)
    return tree.map_tensors(lambda tensor: linked if tensor is inputs[0] else tensor, arguments)


def _is_hooked_by_user(shard: Tensor) -> bool:
    """Autograd runs both kinds of hook of a linked shard, although it has no gradient for it."""
    later_hooks = torch_private.post_accumulate_hooks(shard)
    return bool(users_hooks(shard)) or not all(is_defined_in(hook, ("fabric.",)) for hook in later_hooks)


class _ShardLink(torch.autograd.Function):
    """Passes a tensor through, and gives the shard no gradient."""

    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, shard: Tensor) -> Tensor:
        return tensor

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        accumulator, _ = ctx.next_functions[1]
        if torch_private.is_gradient_returned(accumulator):
            raise UsageError(
                "autograd.grad was asked for the gradients of FSDP's shards, but a forward uses gathered copies of "
                "them. Call fabric.backward(loss, inputs=...) and read `.grad`, or run the forward and autograd.grad "
                f"inside {FULL_PARAMETERS}."
            )
        return gradients[0], None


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
        return parameter.untyped_storage(), vars(torch_private.dtensor_shard_unannounced(parameter)), parameter.shape

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """`check` is among a module's hooks. In a copy or a pickle of that module, it checks nothing."""
        return DataAssignments, (nn.Module(),)

    def check(self, *hook_arguments: Any) -> None:
        """Called before anything reads the shards."""
        for parameter, (storage, shard, shape) in self._marks.items():
            has_same_shard = vars(torch_private.dtensor_shard_unannounced(parameter)) is shard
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
