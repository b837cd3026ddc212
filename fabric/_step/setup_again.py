"""Setting up a module for a second time, as for a second stage of training.

A replicated module's first set-up is undone. A sharded one cannot be sharded twice, so it goes on with its first.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from typing_extensions import override

from fabric._core.tensors.torch_private import uncompiled
from fabric._step.gradients.registry import ModuleRecord, Registry
from fabric._step.module import FabricModule
from fabric.errors import ConfigError, UsageError
from fabric.strategies import Strategy

_SHARDED = "_fabric_sharded"


def forget(registry: Registry, module: nn.Module) -> list[ModuleRecord]:
    """Undo an earlier set-up of this module, and return its record if that is still alive.

    The ranks may differ in whether it is, so this must not communicate.
    """
    records = [record for record in registry.modules if record.grad_sync.module is module]
    for state in registry.states:
        is_transformed = state.scale is not None or state.normalizer is not None
        if state.grad_sync.module is module and state.is_pending and is_transformed and state.has_gradients():
            raise UsageError(
                f"This {type(module).__name__} has scaled or weighted gradients that no optimizer has stepped on. "
                "Call optimizer.step() or model.zero_grad() before you set it up again."
            )
    registry.remove_module(module)
    return records


def follow(
    outdated: list[ModuleRecord], record: ModuleRecord, registry: Registry, wrappers: Iterable[FabricModule]
) -> None:
    """Have a module's earlier wrappers, and the set-up models that contain it, use its new record."""
    for parent in registry.modules:
        parent.parts = [record if part in outdated else part for part in parent.parts]
    for wrapper in wrappers:
        if wrapper.module is record.grad_sync.module:
            wrapper._fabric_follow(record)


@dataclass
class _Sharded:
    """The first set-up of a sharded module, which is kept on that module."""

    record: ModuleRecord
    entry: nn.Module
    parameter_names: list[str]

    @override
    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has not been set up


def remember_sharded(record: ModuleRecord, entry: nn.Module) -> None:
    """Called when a set-up has sharded a module."""
    module = record.grad_sync.module
    vars(module)[_SHARDED] = _Sharded(record, entry, _names(module))


def same_sharded_module(strategy: Strategy, registry: Registry, entry: nn.Module) -> FabricModule | None:
    """A new wrapper for a module that this Fabric has sharded, or None for any other."""
    module = uncompiled(entry)
    sharded = vars(module).get(_SHARDED)
    if sharded is None or sharded.record not in list(registry.modules):
        return None
    if changed := set(_names(module)).symmetric_difference(sharded.parameter_names):
        raise ConfigError(
            f"This {type(module).__name__} is sharded already, and has since gained or lost {min(changed)!r}. "
            "Build the new model, load fabric.full_state_dict(model) or a checkpoint into it, and set that up."
        )
    entry = sharded.entry if entry is module else entry
    return FabricModule(sharded.record, entry, strategy.precision, strategy.root_device)


def _names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters()]
