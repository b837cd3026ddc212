"""Setting up modules and optimizers, in either order, so that each optimizer trains the live parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core import shards
from fabric._step.ledger import Ledger
from fabric._step.module import FabricModule, uncompiled
from fabric._step.optimizer import FabricOptimizer, drop_foreign_state, find_ledger, wrap
from fabric._step.step import Step
from fabric._step.wide import replace_parameters
from fabric.errors import ConfigError
from fabric.strategies import Strategy
from fabric.strategies._placing import homes
from fabric.strategies._spread import Spread


class Setup:
    """Sets things up for one Fabric."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.step = Step(strategy)
        self._successors = WeakIdKeyDictionary()
        """The parameters that sharding or a move has replaced, each with the one that took its place."""
        self._loose = WeakIdKeyDictionary()

    def check_module(self, module: Any) -> None:
        """Raise unless this module can be set up."""
        if not isinstance(module, nn.Module):
            raise ConfigError(f"Set-up takes a torch.nn.Module first, but got a {type(module).__name__}.")
        plain, done = uncompiled(module), [spread.module for spread in self.step.spreads]
        if (isinstance(plain, FabricModule) and "_fabric_copy" not in vars(plain)) or any(plain is one for one in done):
            raise ConfigError(
                f"This {type(getattr(plain, 'module', plain)).__name__} has been set up already. "
                "Set a model up once, and keep using what that call returned."
            )
        if isinstance(plain, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ConfigError(
                f"This model is wrapped in {type(plain).__name__}. Pass its .module: the strategy wraps it."
            )

    def check_optimizer(self, optimizer: Any) -> None:
        """Raise unless this optimizer can be set up."""
        if not isinstance(optimizer, Optimizer):
            fix = {"DataLoader": "Use setup_dataloaders()."}.get(type(optimizer).__name__, "")
            fix = "Pass it as scheduler=." if isinstance(optimizer, torch.optim.lr_scheduler.LRScheduler) else fix
            raise ConfigError(f"Expected an optimizer, but got a {type(optimizer).__name__}. {fix}".strip())
        ledger = find_ledger(optimizer)
        if isinstance(optimizer, FabricOptimizer) or (ledger is not None and ledger in self.step.ledgers):
            raise ConfigError(
                f"This {type(optimizer).__name__} has been set up already. "
                "Set an optimizer up once, and keep using what that call returned."
            )

    def module(self, entry: nn.Module, move: bool) -> FabricModule:
        """Set up a module, or a compiled one."""
        strategy, module = self._strategy, uncompiled(entry)
        if isinstance(module, FabricModule):  # a deep copy of a set-up one
            entry = module = module.module
        places = homes(module)
        with strategy.comm.watch.call("setup"):
            spread = strategy.spread(strategy.precision.convert_module(module), move)
        if spread.module is not module:  # parallelize_fn has returned another object
            entry, spread.module = spread.module, uncompiled(spread.module)
        for old, ((owner, name), *_) in places.items():
            if (new := owner._parameters.get(name)) is not None and new is not old:
                self._successors[old] = new
        self.step.add(spread)
        for ledger in self.step.ledgers:
            self._follow_parameters(ledger.optimizer)
            self._assign(ledger)
        return FabricModule(spread, entry, strategy.precision, strategy.root_device)

    def optimizer(self, optimizer: Optimizer, after_step: Callable[[], None] | None) -> Any:
        """Set up an optimizer."""
        self._follow_parameters(optimizer)
        ledger = Ledger(self._strategy.update(optimizer), self.step.optimizers)
        self.step.optimizers += 1
        ledger.stepped_at = self.step.backwards
        self._assign(ledger)
        drop_foreign_state(ledger)
        self.step.ledgers[ledger] = None
        return wrap(ledger, self.step, self._assign, after_step)

    def _follow_parameters(self, optimizer: Optimizer) -> None:
        """Point the optimizer at the live parameters, and bring its state to where they are."""
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        replace_parameters(optimizer, {old: self._successors[old] for old in held if old in self._successors})
        for parameter, state in optimizer.state.items():
            if not isinstance(parameter, Tensor) or not isinstance(state, dict):
                continue
            dtype = torch.float32 if parameter.dtype == torch.float16 and self.step.scale else parameter.dtype
            for key, value in state.items():
                if key != "step" and isinstance(value, Tensor) and value.is_floating_point() and not value.is_meta:
                    if shards.is_sharded(parameter) and not shards.is_sharded(value) and value.shape == parameter.shape:
                        value = shards.shard_like(value, parameter)
                    state[key] = value.to(dtype) if shards.is_sharded(value) else value.to(parameter.device, dtype)

    def _assign(self, ledger: Ledger) -> None:
        """Find the module of each of the optimizer's parameters. Those that have none are replicated as one."""
        parameters = ledger.update.parameters()
        left = dict.fromkeys(parameters)
        spreads: dict[Spread, list[Any]] = {}
        for spread in sorted(self.step.spreads, key=lambda spread: spread.module in self._loose):
            own = [parameter for parameter in spread.parameters if parameter in left]
            if own:
                spreads[spread] = own
                for parameter in own:
                    del left[parameter]
        if left and not any(parameter.is_meta for parameter in left):
            holder = nn.Module()
            holder._parameters.update({f"optimizer parameter {n}": p for n, p in enumerate(left)})  # type: ignore[misc]
            self._loose[holder] = None
            with self._strategy.comm.watch.call("setup"):
                spread = self._strategy.replicate(holder)
            spreads[spread] = list(left)
            self.step.add(spread)
        ledger.spreads, ledger.known = spreads, len(parameters)
        ledger.update.modules = [spread.module for spread in spreads]
