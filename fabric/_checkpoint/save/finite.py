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
from fabric._storage.paths import StoragePath
from fabric.errors import CheckpointError


def has_finite_weights(state: Mapping[str, Any], engine: GradientEngine) -> bool:
    """Whether what training changes is finite on every rank. All ranks call this."""
    is_finite = _are_finite(_trained_tensors(state, engine), allows_masks=False)
    return all(engine.strategy.comm.distinct_objects(is_finite))


def refusal_to_replace(
    place: StoragePath, state: Mapping[str, Any], saved: Any, engine: GradientEngine
) -> CheckpointError | None:
    """An error if training has blown up, and the captured tree `saved` has the result. All ranks call this.

    A copy from before, such as the best weights so far, may still be saved.
    """
    is_good = _are_finite(_trained_tensors(state, engine), allows_masks=True)
    if all(engine.strategy.comm.distinct_objects(is_good)):
        return None
    is_good = _are_finite([one for one in tensors.by_path(saved).values() if one.dim()], allows_masks=True)
    if all(engine.strategy.comm.distinct_objects(is_good)):
        return None
    return CheckpointError(
        f"The weights hold NaN or inf, so they do not replace {place}. Go back to that with fabric.load(). To save "
        "such weights on purpose, give a path that does not exist yet."
    )


def _trained_tensors(state: Mapping[str, Any], engine: GradientEngine) -> list[Tensor]:
    """The parameters that are not frozen, and the running statistics of batch norm.

    Those of all set-up optimizers count, since the state may hold `model.state_dict()` in place of the model.
    """
    optimizers = [
        *tensors.instances_of(Optimizer, state).values(),
        *(one.optimizer for one in engine.registry.optimizers),
    ]
    modules = tensors.instances_of(nn.Module, state).values()
    parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    parameters += [parameter for module in modules for parameter in module.parameters()]
    buffers = [buffer for module in modules for name, buffer in module.named_buffers() if name.endswith("running_var")]
    return [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad] + buffers


@torch.no_grad()
def _are_finite(values: list[Tensor], allows_masks: bool) -> bool:
    """Looks at the least and the greatest of this rank's values, so it makes no copy and waits for the device once.

    `allows_masks` accepts -inf beside finite values, which is how a CRF, for one, rules out a transition.
    """
    parts = [part for one in values if not (nn.parameter.is_lazy(one) or is_empty(one)) for part in dense_parts(one)]
    parts = [part for part in parts if part.is_floating_point() and part.itemsize > 1 and part.numel()]
    extremes = [extreme for part in parts for extreme in ([part.max()] if allows_masks else torch.aminmax(part))]
    return not extremes or bool(shards.stack_scalars(extremes, extremes[0].device).isfinite().all())
