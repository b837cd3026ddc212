"""Telling whether the weights that are about to be saved hold NaN or inf."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.save.divergence import dense_parts
from fabric._core.tensors import shards
from fabric._parallel.optimizers.step import parameters_of
from fabric._parallel.placement import is_empty
from fabric._step.engine import GradientEngine


@torch.no_grad()
def has_finite_weights(state: Mapping[str, Any], engine: GradientEngine) -> bool:
    """Whether the trained parameters are finite on every rank. All ranks call this.

    Those of all set-up optimizers count, since the state may hold `model.state_dict()` in place of the model. Frozen
    ones cannot have changed, and are not read. This makes no copy, and waits for the device once.
    """
    optimizers = [
        *tensors.instances_of(Optimizer, state).values(),
        *(one.optimizer for one in engine.registry.optimizers),
    ]
    parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    parameters += [p for module in tensors.instances_of(nn.Module, state).values() for p in module.parameters()]
    extremes = [extreme for p in dict.fromkeys(parameters) if p.requires_grad for extreme in _extremes(p)]
    is_finite = not extremes or bool(shards.stack_scalars(extremes, extremes[0].device).isfinite().all())
    return all(engine.strategy.comm.distinct_objects(is_finite))


def _extremes(parameter: Tensor) -> list[Tensor]:
    """The least and the greatest of this rank's values. Both are NaN if any value is."""
    if nn.parameter.is_lazy(parameter) or is_empty(parameter):
        return []
    parts = [part for part in dense_parts(parameter) if part.is_floating_point() and part.itemsize > 1 and part.numel()]
    return [extreme for part in parts for extreme in torch.aminmax(part)]
