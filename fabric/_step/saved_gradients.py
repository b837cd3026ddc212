"""Gradients that no optimizer has stepped on, in a checkpoint, so that a run can stop between two micro-batches.

The keys are those of the checkpoint format: `unit` is a `GradState`'s normalizer, and `total` its sum of weights. The
optional key `final` says that the gradients were final. These stand once for the optimizer. If its parameters are in
several states, the optional key `groups` has them for each.
"""

from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric._parallel.optimizers.step import parameters_of
from fabric._step.engine import GradientEngine
from fabric._step.gradients.grad_state import GradState, Phase
from fabric._step.gradients.registry import OptimizerRecord

Part = dict[str, Any]


def capture(engine: GradientEngine, record: OptimizerRecord) -> tuple[Part, Part]:
    """One optimizer's gradients: those that all ranks have in common, and this rank's own."""
    strategy = engine.strategy
    indices = {parameter: index for index, parameter in enumerate(parameters_of(record.optimizer))}
    states = [state for state in record.states if state.is_pending or engine.fast_path]
    differ = strategy.replicas_differ or not all(state.is_reduced for state in states)
    pending = indices.keys() if engine.fast_path else {p for state in states for p in state.parameters}
    common: Part = {"gradients": {}, "data_ranks": strategy.mesh.loss_count}
    own: Part = {"gradients": {}, "differ": differ}
    for parameter, index in indices.items():
        if parameter.grad is None or parameter not in pending:
            continue
        gradient: Any = parameter.grad.detach()
        # FSDP has reduced what it shards. Tensor parallelism alone leaves out the other data-parallel ranks.
        is_common = shards.is_sharded(gradient) and gradient.device_mesh.size() == strategy.world_size
        if differ and not is_common:
            own["gradients"][index] = shards.full_tensor(gradient)
        else:
            common["gradients"][index] = gradient
    own |= _factors(states[0]) if states else {"scale": 1.0, "unit": None, "total": None}
    if len(states) > 1:
        own["groups"] = [
            _factors(state) | {"parameters": [indices[p] for p in state.parameters if p in indices]} for state in states
        ]
    return common, own


def _factors(state: GradState) -> Part:
    scale = 1.0 if state.scale is None else state.scale.item()
    return {"scale": scale, "unit": state.normalizer, "total": state.weight_sum, "final": state.phase is Phase.FINAL}


def restore(engine: GradientEngine, record: OptimizerRecord, common: Part, ranks: list[Part], same_ranks: bool) -> None:
    """The reverse of `capture`. `same_ranks` says that the saved job had this one's size and strategy."""
    strategy, parameters = engine.strategy, parameters_of(record.optimizer)
    if any(_factors_of(ranks[0], index)["unit"] is not None for index in range(len(parameters))):
        engine.use_weights()  # now, since leaving the fast path would reset states that are already restored
    if not (same_ranks and common["data_ranks"] == strategy.mesh.loss_count):
        own = _averaged(ranks)
    else:
        own = ranks[strategy.global_rank]
    for index, saved in (common["gradients"] | own["gradients"]).items():
        parameters[index].grad = _like(parameters[index], saved)
    indices = {parameter: index for index, parameter in enumerate(parameters)}
    for state in record.states:
        if state.parameters:
            _restore_state(engine, state, _factors_of(own, indices[state.parameters[0]]), common, own["differ"])
    record.stepped_at = -1


def _restore_state(engine: GradientEngine, state: GradState, factors: Part, common: Part, differ: bool) -> None:
    normalizer = weight_sum = scale = None
    if factors["unit"] is not None:
        ratio = common["data_ranks"] / engine.strategy.mesh.loss_count  # fewer ranks each stand for more of the weight
        weights = engine.use_weights()
        normalizer = weights.normalizer(weights.checked(factors["unit"] * ratio))
        weight_sum = weights.checked(factors["total"] * ratio)
    if factors["scale"] != 1:
        scale = torch.full((), factors["scale"], dtype=torch.float32, device=engine.strategy.root_device)
    state.restore(scale, normalizer, weight_sum, reduced=not differ, final=factors.get("final", False) and not differ)
    if not engine.loss_scale:
        state.rescale(None, None)


def _factors_of(own: Part, index: int) -> Part:
    """The scale, normalizer and sum of weights of one parameter's gradient."""
    return next((group for group in own.get("groups", ()) if index in group["parameters"]), own)


def _like(parameter: Tensor, saved: Any) -> Tensor:
    if shards.is_sharded(saved):  # this rank's shard, which has been read to the CPU
        return torch_private.dtensor_like(parameter, shards.to_local(saved).to(shards.to_local(parameter)))
    if shards.is_sharded(parameter):
        return shards.shard_like(saved, parameter).to(parameter.dtype)
    return shards.read(saved).to(parameter)


def _averaged(ranks: list[Part]) -> Part:
    """One part that, held by every rank, adds up to what the saved ranks held between them."""
    merged: Part = _mean_factors(ranks) | {"gradients": {}}
    if "groups" in merged:
        merged["groups"] = [_mean_factors(groups) for groups in zip(*(own["groups"] for own in ranks), strict=True)]
    for own in ranks:
        for index, gradient in own["gradients"].items():
            normalizer, mean = _factors_of(own, index)["unit"], _factors_of(merged, index)["unit"]
            share = 1.0 if normalizer is None else float(normalizer / (mean or 1))
            merged["gradients"][index] = gradient * (share / len(ranks)) + merged["gradients"].get(index, 0)
    return merged


def _mean_factors(parts: Any) -> Part:
    if parts[0]["unit"] is None:
        return dict(parts[0])
    return parts[0] | {name: torch.stack([part[name] for part in parts]).mean() for name in ("unit", "total")}
