"""Naming what a loop does to sharded parameters that torch would get wrong in silence."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core import graphs, shards, torch_private
from fabric.errors import UsageError


def check_not_replaced(records: Iterable[Any]) -> None:
    """FSDP puts its own parameter into each module whenever it gathers or frees one, over whatever is there."""
    for record in records:
        for module, name in torch_private.fsdp_slots(record):
            found = torch_private.parameter_slots(module).get(name)
            if torch_private.fsdp_has_made(record, found):
                continue
            if shards.is_sharded(found) and torch_private.fsdp_gathered(record) is None:
                continue  # FSDP adopts it at the first forward
            raise UsageError(
                f"{type(module).__name__}.{name} was replaced or removed after FSDP had sharded it, as an assignment, "
                "pruning, a parametrization or functional_call does, and FSDP would put the old one back. Do that "
                "before set-up, replace the whole layer, or use strategy='ddp_sharded'."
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
        """Called before each forward."""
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
                "Write p.data.copy_(new) for `p.data = new`, and p.data.sub_(step) for `p.data -= step`."
            )


class TensorParallelPasses:
    """Where DTensor redistributes a gradient it drops that gradient's graph, so second derivatives would lack terms."""

    def __init__(self) -> None:
        self._has_created_graph = False

    def watch(self, output: Any) -> None:
        """Called with the output of each forward."""
        for tensor in graphs.differentiable(output):
            tensor.register_hook(self._on_backward)

    def _on_backward(self, gradient: Tensor) -> None:
        if torch.is_grad_enabled():
            self._has_created_graph = True
        elif self._has_created_graph:
            self.reset()
            raise UsageError(
                "This loss is built on a gradient (create_graph=True), but torch cannot differentiate twice through "
                "tensor-parallel layers. Use strategy='fsdp' or 'ddp_sharded' for this model."
            )

    def reset(self) -> None:
        """Called after each pass that has given the parameters their gradients."""
        self._has_created_graph = False
