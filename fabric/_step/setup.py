"""Setting up modules and optimizers, in either order, so that each optimizer trains the live parameters."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core.tensors.torch_private import uncompiled
from fabric._parallel.optimizers.step import optimizers_in, parameters_of, state_of
from fabric._setup.pipeline import set_up_batch_norm, setup_module
from fabric._step.engine import GradientEngine
from fabric._step.gradients.parameter_hooks import remove_hook
from fabric._step.gradients.registry import ModuleRecord
from fabric._step.module import FabricModule
from fabric._step.optimizer import FabricOptimizer, drop_foreign_state, find_record, wrap
from fabric.errors import ConfigError
from fabric.strategies import Strategy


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
        outdated: list[ModuleRecord] = []
        if registry.state_count:
            from fabric._step import setup_again

            if (wrapper := setup_again.same_sharded_module(strategy, registry, entry)) is not None:
                set_up_batch_norm(strategy, module, sync_batchnorm)
                return wrapper
            outdated = setup_again.forget(registry, module)
        result = setup_module(strategy, entry, move, registry.module_grad_syncs(), sync_batchnorm)
        self._successors.update(result.successors)
        for old, new in result.successors.items():
            from fabric._setup.relink import carry_over_hooks

            remove_hook(old)
            carry_over_hooks(old, new)
        self._removed.update(result.removed)
        record = self.engine.add_module(result.grad_sync)
        record.with_own_numbers = strategy.rank_random.own
        own = set(result.grad_sync.parameters)
        for optimizer in registry.optimizers:  # those that were set up before their model
            if any(self._successors.get(p, p) in own or p in result.removed for p in optimizer.parameters):
                self._relink(optimizer.optimizer)
                self.engine.assign(optimizer)
        if outdated or strategy.shards_model:
            from fabric._step import setup_again

            setup_again.follow(outdated, record, registry, self._wrappers)
            if strategy.shards_model:
                setup_again.remember_sharded(record, result.entry)
        wrapper = FabricModule(record, result.entry, strategy.precision, strategy.root_device)
        self._wrappers.add(wrapper)
        return wrapper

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
        if self._removed and (lost := [self._removed[p] for p in held if p.requires_grad and p in self._removed]):
            raise ConfigError(
                f"This {type(optimizer).__name__} trains {lost[0]!r}, which set-up has taken out of the model, and no "
                "parameter has that name now. Set the model up first, and build the optimizer from what that returns."
            )
        successors = {old: self._successors[old] for old in held if old in self._successors} if self._successors else {}
        if successors or any(map(state_of, optimizers_in(optimizer))):
            from fabric._setup import relink

            relink.replace_parameters(optimizer, successors)
            relink.place_state(optimizer, steps_in_fp32=self._strategy.precision.scales_loss)
