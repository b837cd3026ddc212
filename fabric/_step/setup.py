"""Setting up modules and optimizers, in either order, so that each optimizer trains the live parameters."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from fabric._core.tensors import quantized, shards
from fabric._core.tensors.torch_private import uncompiled
from fabric._parallel.optimizers.step import optimizers_in, parameters_of, state_of
from fabric._parallel.placement import is_deferred
from fabric._setup.pipeline import set_up_batch_norm, setup_module
from fabric._step.engine import GradientEngine
from fabric._step.gradients.parameter_hooks import carry_over_hooks
from fabric._step.gradients.registry import ModuleRecord, replace_parameters
from fabric._step.module import FabricModule
from fabric._step.optimizer import FabricOptimizer, drop_foreign_state, find_record, wrap
from fabric.errors import ConfigError, UsageError
from fabric.strategies import Strategy

_SHARDED = "_fabric_sharded"


@dataclass
class _Sharded:
    """Kept on a sharded module. It cannot be sharded twice, so setting it up again goes on with the first set-up."""

    record: ModuleRecord
    entry: nn.Module
    parameter_names: list[str]

    @override
    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module has not been set up


class Setup:
    """Sets things up for one Fabric."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.engine = GradientEngine(strategy)
        self._successors = WeakIdKeyDictionary()
        """The parameters that set-up has replaced, each with the one that took its place."""
        self._removed = WeakIdKeyDictionary()
        """The parameters that set-up has taken out of their model, each with its name."""
        self._wrappers: weakref.WeakSet[FabricModule] = weakref.WeakSet()

    def check_module(self, module: Any) -> None:
        """Raise unless this module can be set up."""
        if not isinstance(module, nn.Module):
            raise ConfigError(f"Set-up takes a torch.nn.Module first, but got a {type(module).__name__}.")
        module = uncompiled(module)
        if isinstance(module, FabricModule) and not module._fabric_is_copy:
            raise ConfigError(
                f"This {type(module.module).__name__} has been set up already. "
                "Keep using it, or pass the original, model.module, to set that up again."
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ConfigError(
                f"This model is wrapped in {type(module).__name__}. Pass its .module: the strategy wraps it."
            )

    def check_optimizer(self, optimizer: Any) -> None:
        """Raise unless this optimizer can be set up."""
        if not isinstance(optimizer, Optimizer):
            message = f"Expected an optimizer, but got a {type(optimizer).__name__}."
            if isinstance(optimizer, DataLoader):
                message += " Use setup_dataloaders()."
            elif isinstance(optimizer, torch.optim.lr_scheduler.LRScheduler):
                message += " Pass it as scheduler=."
            raise ConfigError(message)
        if isinstance(optimizer, FabricOptimizer) or find_record(optimizer) in list(self.engine.registry.optimizers):
            raise ConfigError(
                f"This {type(optimizer).__name__} has been set up already. "
                "Set an optimizer up once, and keep using what that call returned."
            )

    def module(self, entry: nn.Module, move: bool, sync_batchnorm: bool) -> FabricModule:
        """Set up a module, or a compiled one."""
        strategy, registry = self._strategy, self.engine.registry
        if isinstance(uncompiled(entry), FabricModule):  # a deep copy of a set-up one
            entry = uncompiled(entry).module
        module = uncompiled(entry)
        sharded = vars(module).get(_SHARDED)
        if sharded is not None and sharded.record in list(registry.modules):
            set_up_batch_norm(strategy, module, sync_batchnorm)
            return self._sharded_module_again(entry, sharded)
        outdated = self._forget(module)
        result = setup_module(strategy, entry, move, registry.module_grad_syncs(), sync_batchnorm)
        self._successors.update(result.successors)
        for old, new in result.successors.items():
            carry_over_hooks(old, new)
        self._removed.update(result.removed)
        record = self.engine.add_module(result.grad_sync)
        record.with_own_numbers = strategy.rank_random.own
        own = set(result.grad_sync.parameters)
        for optimizer in registry.optimizers:  # those that were set up before their model
            if any(self._successors.get(p, p) in own or p in result.removed for p in optimizer.parameters):
                self._relink(optimizer.optimizer)
                self.engine.assign(optimizer)
        for parent in registry.modules:
            parent.parts = [record if part in outdated else part for part in parent.parts]
        for earlier in self._wrappers:
            if earlier.module is record.grad_sync.module:
                earlier._fabric_follow(record)
        if strategy.shards_model:
            vars(record.grad_sync.module)[_SHARDED] = _Sharded(record, result.entry, _names(record.grad_sync.module))
        wrapper = FabricModule(record, result.entry, strategy.precision, strategy.root_device)
        self._wrappers.add(wrapper)
        return wrapper

    def _forget(self, module: nn.Module) -> list[ModuleRecord]:
        """Undo an earlier set-up of this module, and return its record if that is still alive.

        The ranks may differ in whether it is, so this must not communicate.
        """
        registry = self.engine.registry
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

    def _sharded_module_again(self, entry: nn.Module, sharded: _Sharded) -> FabricModule:
        module = uncompiled(entry)
        if changed := set(_names(module)).symmetric_difference(sharded.parameter_names):
            raise ConfigError(
                f"This {type(module).__name__} is sharded already, and has since gained or lost {min(changed)!r}. "
                "Build the new model, load fabric.full_state_dict(model) or a checkpoint into it, and set that up."
            )
        entry = sharded.entry if entry is module else entry
        return FabricModule(sharded.record, entry, self._strategy.precision, self._strategy.root_device)

    def optimizer(self, optimizer: Optimizer, after_step: Callable[[], None] | None) -> Any:
        """Set up an optimizer."""
        self._relink(optimizer)
        record = self.engine.registry.add_optimizer(self._strategy.optimizer_step(optimizer), self.engine.backwards)
        self.engine.assign(record)
        drop_foreign_state(record)
        return wrap(record, self.engine, after_step)

    def _relink(self, optimizer: Optimizer) -> None:
        """Point the optimizer at the live parameters, and bring its state to where they are."""
        held = parameters_of(optimizer)
        if lost := [self._removed[p] for p in held if p.requires_grad and p in self._removed]:
            raise ConfigError(
                f"This {type(optimizer).__name__} trains {lost[0]!r}, which set-up has taken out of the model, and no "
                "parameter has that name now. Set the model up first, and build the optimizer from what that returns."
            )
        replace_parameters(optimizer, {old: self._successors[old] for old in held if old in self._successors})
        for holder in optimizers_in(optimizer):
            for group in holder.param_groups:
                for parameter in group["params"]:
                    if isinstance(state := state_of(holder).get(parameter), dict):
                        for key, value in state.items():
                            state[key] = self._placed(holder, parameter, group, key, value)

    def _placed(self, optimizer: Optimizer, parameter: Tensor, group: dict[str, Any], key: Any, value: Any) -> Any:
        """A value of the optimizer's state, with the device, dtype and sharding that a step would have given it."""
        if not isinstance(value, Tensor) or value.is_meta or parameter.is_meta:
            return value
        if is_deferred(value):  # as Adagrad makes its state from a parameter that was built empty
            value = value.compute()  # type: ignore[attr-defined]
        device = shards.to_local(parameter).device
        if key == "step" or (value.dim() == 0 and parameter.dim() > 0):  # only some kernels count on the device
            return value.to(device) if group.get("fused") or group.get("capturable") else value
        if quantized.is_low_bit_optimizer(optimizer) or quantized.is_wrapper(value):
            from fabric._quantization import optimizer_state

            if optimizer_state.is_bitsandbytes(optimizer):
                return value.to(device)
            if not shards.is_sharded(value) and optimizer_state.is_quantized_state(optimizer, key, value):
                value = optimizer_state.read(optimizer, parameter, key, value)
        if shards.is_sharded(parameter) and not shards.is_sharded(value) and value.shape == parameter.shape:
            value = shards.shard_like(value, parameter)
        if value.is_floating_point() and parameter.is_floating_point():
            steps_in_fp32 = parameter.dtype == torch.float16 and self.engine.loss_scale
            value = value.to(torch.float32 if steps_in_fp32 else parameter.dtype)
        return value.to(device)


def _names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters()]
