"""Stepping an element-wise optimizer on this rank's shards as plain tensors.

Such an optimizer computes the same on a shard as on the whole tensor. Given DTensors, torch works out a sharding for
each of its operations, which takes longer than the arithmetic, and at the first step grows with the square of the
number of tensors. Outside its step, the optimizer's parameters and state are DTensors as ever.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fabric._core.tensors import torch_private
from fabric._parallel.optimizers.known_classes import class_that_steps

_ELEMENT_WISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


def is_element_wise(kind: type) -> bool:
    """Whether optimizers of this class are known to update each element of a parameter by itself."""
    return class_that_steps(kind) in _ELEMENT_WISE


@contextmanager
def on_local_shards(optimizer: Optimizer) -> Iterator[None]:
    """A context in which the optimizer has the local shard in place of each DTensor that it is about to step."""
    own_state, own_parameters = optimizer.state, [group["params"] for group in optimizer.param_groups]
    local_state: defaultdict[Tensor, Any] = defaultdict(dict)
    stepped: list[tuple[Tensor, Tensor]] = []
    try:
        optimizer.state = local_state
        for group in optimizer.param_groups:
            parameters, group["params"] = group["params"], []
            for parameter in parameters:
                if (gradient := parameter.grad) is None:
                    continue
                local, local_state[local] = _local_view(parameter, gradient, own_state.get(parameter, {}))
                group["params"].append(local)
                stepped.append((parameter, local))
        yield
    finally:
        optimizer.state = own_state
        for group, parameters in zip(optimizer.param_groups, own_parameters, strict=True):
            group["params"] = parameters
        for parameter, local in stepped:
            if local is not parameter:
                local.grad = None
            if state := local_state[local]:
                _keep_new_state(own_state[parameter], state, None if local is parameter else parameter)
        torch.autograd.graph.increment_version([parameter for parameter, local in stepped if local is not parameter])


def _local_view(parameter: Tensor, gradient: Tensor, state: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """What the optimizer steps for a parameter, and the state for that.

    It is the parameter itself unless its shard is a plain tensor, and its gradient and state are sharded like it.
    """
    if not isinstance(parameter, DTensor) or not _is_sharded_like(gradient, parameter):
        return parameter, state
    local, local_state = torch_private.dtensor_shard(parameter), dict(state)
    if type(local) is not Tensor:
        return parameter, state
    for key, value in state.items():
        if _is_sharded_like(value, parameter):
            local_state[key] = torch_private.dtensor_shard(value)
        elif isinstance(value, Tensor) and value.dim() > 0:
            return parameter, state
    local.grad = torch_private.dtensor_shard(gradient)
    return local, local_state


def _is_sharded_like(value: Any, parameter: DTensor) -> bool:
    return isinstance(value, DTensor) and value.placements == parameter.placements


def _keep_new_state(state: dict[str, Any], local_state: dict[str, Any], sharded: Tensor | None) -> None:
    """The optimizer changes its tensors in place, so only those that it has just made need to become DTensors."""
    for key, value in local_state.items():
        if state.get(key) is None:
            is_shard = sharded is not None and isinstance(value, Tensor) and value.dim() > 0
            state[key] = torch_private.dtensor_like(sharded, value) if is_shard else value
