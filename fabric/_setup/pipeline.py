"""The one pipeline that sets a module up, under every strategy.

    convert -> move -> check and broadcast -> parallelize -> check again -> materialize -> gradient sync -> relink

A strategy takes part at two points: `parallelize` changes the module, and `grad_sync` says how its gradients are
reduced. Any stage may replace parameters, so the pipeline reports which one took the place of which, and the
optimizers are pointed at the new ones. Parts of the module that were set up earlier are hidden from every stage.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fabric._core.config.optional import too_old_library
from fabric._core.process.log import logger
from fabric._core.tensors.torch_private import BatchNorm, uncompiled
from fabric._parallel import placement
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.placement import Slot, parameter_in, slots_by_name
from fabric.errors import ConfigError
from fabric.strategies import Strategy

if TYPE_CHECKING:
    from fabric._setup.replaced_parameters import ReplacedParameters


@dataclass(frozen=True)
class SetupResult:
    """A module that has been through the pipeline."""

    entry: nn.Module
    """What a forward calls: the module, or a compiled form of it."""
    grad_sync: GradSync
    successors: dict[Tensor, Tensor]
    """Each parameter that was replaced, with the one that took its place."""
    removed: dict[Tensor, str]
    """Each parameter that has no successor, with the name that it had."""


def setup_module(
    strategy: Strategy, entry: nn.Module, move: bool, earlier: Collection[GradSync], sync_batchnorm: bool = True
) -> SetupResult:
    """Set up a module, which may be compiled. `earlier` are the modules that were set up before."""
    comm, device, module = strategy.comm, strategy.root_device, uncompiled(entry)
    if comm.rank == 0 and (advice := too_old_library(module)):  # now, and not only when the training is over
        logger.info(advice)
    with comm.call("setup"), ExitStack() as stack:
        has_hidden_parts = False
        if earlier:
            from fabric._setup.earlier_parts import hidden_from_setup

            has_hidden_parts = stack.enter_context(hidden_from_setup(module, earlier))
        before = {name: (slot, parameter_in(slot)) for name, slot in slots_by_name(module).items()}
        entry = _new_entry(entry, strategy.precision.convert_module(module), "convert_module")
        module = uncompiled(entry)
        if quantization := placement.quantization_for(module):
            quantization.prepare_layers(module, device, move=move and not strategy.shards_model)
        if move and not strategy.shards_model:  # a model that is to be sharded may not fit on the device yet
            placement.move(module, device)
        fill = None
        if placement.has_empty_tensors(module):
            fill = _sharded_stages().take_initial_values(strategy, module, stack)
        if strategy.sync_module_states:
            placement.sync_module_states(module, comm)
        set_up_batch_norm(strategy, module, sync_batchnorm)  # first, so that an activation checkpoint goes around it

        entry = _new_entry(entry, strategy.parallelize(module), "parallelize_fn")
        module = uncompiled(entry)
        if quantization:
            quantization.check_after_parallelize(module)
        if replaced := _replaced_parameters(before, module):
            replaced.tie_again(module)
        may_have_changed = getattr(strategy.parallelize, "__func__", None) is not Strategy.parallelize
        if may_have_changed and strategy.sync_module_states and comm.size > 1:
            placement.check_same_tensors(placement.named_tensors(module), comm, _SAME_PARAMETERS)
        if move and strategy.shards_model:
            placement.move(module, device)
        # `parallelize_fn` may have added an empty parameter.
        if may_have_changed and fill is None and placement.has_empty_tensors(module):
            fill = _sharded_stages().take_initial_values(strategy, module, stack)
        needs_init = fill is not None and fill(module)
        if strategy.mesh.batch_comm.size > 1:
            _sharded_stages().sync_random_state(strategy)
        strategy.rank_random.compare_seeds()
        if strategy.shards_model:
            _sharded_stages().prepare_shards(strategy, module)

        grad_sync = strategy.grad_sync(module)
        grad_sync.needs_init = needs_init
        if strategy.shards_model:
            _sharded_stages().allow_part_calls(strategy, grad_sync)
        if has_hidden_parts:
            grad_sync.fix_submodules()
        replaced = _replaced_parameters(before, module)
        successors, removed = replaced.successors_and_removed(module) if replaced else ({}, {})
        return SetupResult(entry, grad_sync, successors, removed)


def _sharded_stages() -> ModuleType:
    from fabric._setup import sharded_stages

    return sharded_stages


def set_up_batch_norm(strategy: Strategy, module: nn.Module, sync: bool) -> None:
    """Have batch norm use the global batch, or this rank's own. A model without any loads no code for that."""
    if strategy.comm.size > 1 and any(
        isinstance(part, BatchNorm | torch.jit.ScriptModule) for part in module.modules()
    ):
        from fabric._setup import batch_norm

        batch_norm.set_up(strategy, module, sync)


_SAME_PARAMETERS = (
    "parallelize_fn must leave every rank with the same parameters, as shards or as copies. "
    "Pipeline stages, where each rank keeps other layers, are not supported."
)


def _new_entry(entry: nn.Module, result: Any, source: str) -> nn.Module:
    """What a forward is to call, after a function of the module has returned `result`."""
    if not isinstance(result, nn.Module):
        raise ConfigError(f"{source} returned {result!r}. It must return the model.")
    return entry if result is uncompiled(entry) else result


def _replaced_parameters(before: dict[str, tuple[Slot, Tensor]], module: nn.Module) -> "ReplacedParameters | None":
    """None as long as each parameter from `before` set-up is still in its place."""
    slots = slots_by_name(module)
    if all(slots.get(name) == slot and parameter_in(slot) is parameter for name, (slot, parameter) in before.items()):
        return None
    from fabric._setup import replaced_parameters

    return replaced_parameters.ReplacedParameters(before)
