"""Loading a checkpoint's tree into the caller's state: first read and check all of it, then change anything.

This file pairs each entry of the state with its saved value, in a `Restorer` for its kind, and puts those in order.
"""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load.modules import ModuleRestorer
from fabric._checkpoint.load.objects import GeneratorState, LoaderRestorer, ObjectRestorer
from fabric._checkpoint.load.optimizer_order import OrderRestorer
from fabric._checkpoint.load.optimizers import OptimizerRestorer, has_own_loading
from fabric._checkpoint.load.own_values import tree_of_this_rank
from fabric._checkpoint.load.plain_values import TensorRestorer, ValuesRestorer
from fabric._checkpoint.load.restorer import Restorer, apply_all, check_all
from fabric._checkpoint.load.staging import Source
from fabric._checkpoint.load.training_state import TrainingRestorer
from fabric._checkpoint.state import frozen
from fabric._checkpoint.state.capture import is_stateful, optimizer_name
from fabric._checkpoint.state.omissions import Omissions
from fabric._checkpoint.state.zero_shards import has_torch_layout
from fabric._core.tensors import shards, tree
from fabric._data.loader import FabricLoader
from fabric._data.setup import LoaderSetup
from fabric._step.engine import GradientEngine
from fabric._step.module import original
from fabric.errors import CheckpointError, CheckpointKeyError
from fabric.strategies import Strategy


def restore(
    source: Source, target: Mapping[str, Any] | Optimizer, engine: GradientEngine, loaders: LoaderSetup
) -> dict[str, Any]:
    """Load a state or an optimizer, and return the saved entries that a state lacks. All ranks call this."""
    comm = source.strategy.comm
    plan = _Plan(source, target)
    unused = comm.run_or_raise_all(plan.add_target)
    restorers = plan.in_order(engine, loaders)
    check_all(restorers, comm)
    if source.strict and isinstance(target, Mapping):
        loaded = {tensor for module in plan.modules for tensor in module.targets.values()}
        frozen.check_unchanged(source.name, target, plan.omissions, loaded, comm)
    apply_all(restorers, comm)
    return unused


def restore_weights(
    strategy: Strategy, name: str, module: nn.Module, saved: Any, strict: bool, omitted: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Load a bare state dict from the file `name`, one tensor at a time. All ranks call this.

    The `omitted` keys keep their values, in a strict load too. Returns the other keys that were missing, and those
    that were unexpected, as torch reports them.
    """
    source = Source(name, saved, module, strategy, strict, mapped=True)
    restorer = ModuleRestorer(source, original(module), saved, (), omitted, streams=True)
    check_all([restorer], strategy.comm)
    apply_all([restorer], strategy.comm)
    return restorer.missing, restorer.unexpected


class _Plan:
    """The restorers of one load, by kind."""

    def __init__(self, source: Source, target: Mapping[str, Any] | Optimizer) -> None:
        self._source, self._target = source, target
        self.omissions = Omissions.of(source.saved)
        self.modules: list[ModuleRestorer] = []
        self._orders: dict[str, OrderRestorer] = {}
        """One for each optimizer, by its key in `__fabric__`."""
        self._objects: list[Restorer] = []
        self._optimizers: list[Restorer] = []
        self._values = ValuesRestorer(source, self.modules)

    def in_order(self, engine: GradientEngine, loaders: LoaderSetup) -> list[Restorer]:
        """All of them, each after those whose objects it may look at."""
        if any(has_own_loading(order.optimizer) for order in self._orders.values()):
            for module in self.modules:  # such an optimizer may read the weights, and may fail once they are loaded
                module.is_undoable = True
        training = TrainingRestorer(self._source, self._orders, engine, loaders)
        return [*self._orders.values(), *self.modules, *self._objects, *self._optimizers, self._values, training]

    def add_target(self) -> dict[Any, Any]:
        """Add a restorer for each part of the target. Returns, on the CPU, the saved entries that it lacks."""
        source = self._source
        if isinstance(self._target, Optimizer):
            self._add_object(self._target, source.saved, ())
            return {}
        if not isinstance(source.saved, Mapping):
            raise CheckpointError(f"{source.name} holds a {type(source.saved).__name__}, not a dict. Use torch.load().")
        saved = {key: value for key, value in tree_of_this_rank(source, self._target).items() if key != KEY}
        return source.read(self._add_container(self._target, saved, ()))

    def _add_container(self, state: Any, saved: Any, path: tree.Path) -> dict[Any, Any]:
        """Add the entries of a dict, list or tuple. Returns the saved entries that it lacks."""
        source = self._source
        saved_items = tree.children(saved)
        if saved_items is None or isinstance(state, Mapping) != isinstance(saved, Mapping):
            raise source.mismatch(path, f"is a {type(saved).__name__} there, but a {type(state).__name__} here")
        wanted, unused = dict(tree.children(state) or ()), dict(saved_items)
        omitted = self.omissions.inside(path)
        missing = [key for key in wanted if key not in unused and key not in omitted]
        if source.strict and missing:
            raise CheckpointKeyError(
                f"{source.name} lacks {tree.show_path((*path, missing[0]), 'state')}. Its keys there are "
                f"{list(unused)[:20]}. Pass strict=False to load the rest, or use fabric.load_raw() for a file that "
                "holds a bare state dict."
            )
        immutable = not isinstance(state, MutableMapping | list)
        for key, value in wanted.items():
            if key not in unused:
                continue
            at, saved_value = (*path, key), unused.pop(key)
            if _loads_in_place(value) or (immutable and isinstance(value, Tensor)):
                self._add_object(value, saved_value, at)
            elif _contains_object(value):
                if unused_inside := self._add_container(value, saved_value, at):
                    unused[key] = unused_inside
            elif not immutable or (isinstance(value, dict | list) and isinstance(value, type(saved_value))):
                self._values.add(state, key, saved_value, at, self.omissions.inside(at))
            elif value != saved_value:
                raise source.mismatch(
                    at, f"lies in a {type(state).__name__}, which cannot be changed; use a list or a dict"
                )
        return unused

    def _add_object(self, value: Any, saved: Any, path: tree.Path) -> None:
        """Add a module, an optimizer, or another object that keeps its identity."""
        source, omitted = self._source, self.omissions.inside(path)
        if isinstance(value, nn.Module):
            self.modules.append(ModuleRestorer(source, original(value), saved, path, omitted))
        elif isinstance(value, Optimizer):
            order = self._orders[optimizer_name(path)] = OrderRestorer(source, value, path, self._target)
            if has_torch_layout(saved):
                self._optimizers.append(OptimizerRestorer(source, order, saved, path))
            else:
                self._optimizers.append(ObjectRestorer(source, value, saved, path, omitted, order))
        elif isinstance(value, Tensor):
            self._objects.append(TensorRestorer(source, value, saved, path))
        elif isinstance(value, FabricLoader):
            self._objects.append(LoaderRestorer(source, value, saved, path))
        elif isinstance(value, torch.Generator):
            self._objects.append(ObjectRestorer(source, GeneratorState(value), saved, path))
        else:
            self._objects.append(ObjectRestorer(source, value, saved, path, omitted))


def _loads_in_place(value: Any) -> bool:
    """Whether a load must keep this very object, because training refers to it."""
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or shards.is_sharded(value) or (value.requires_grad and value.is_leaf)
    return is_stateful(value) or isinstance(value, torch.Generator)


def _contains_object(value: Any) -> bool:
    """Whether a dict, list or tuple holds, at any depth, something that loads in place."""
    if not isinstance(value, Mapping | list | tuple):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return any(_loads_in_place(item) or _contains_object(item) for item in items)
