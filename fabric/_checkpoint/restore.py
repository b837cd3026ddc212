"""Loading a checkpoint's tree into the caller's state: first read and check all of it, then change anything.

This file walks the state, and hands each entry to the file for its kind: `restore_module`, `restore_optimizer`,
`restore_object` or `restore_values`. It also restores the training state under `__fabric__`.

A load that fails leaves every object as it was. What planning cannot check, such as an optimizer's or a hook's own
code, is *attempted* first, with a backup (`undo`). Once that has worked on all ranks, only copies between tensors and
into plain containers are left, which cannot fail. So the weights of an ordinary model need no backup.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import key_matching, optimizer_order, plain_data, tensors, undo
from fabric._checkpoint.capture import is_stateful, optimizer_name
from fabric._checkpoint.key_matching import Rename
from fabric._checkpoint.omissions import Omissions
from fabric._checkpoint.restore_module import ModuleLoad, can_copy
from fabric._checkpoint.restore_object import LoaderLoad, ObjectLoad
from fabric._checkpoint.restore_optimizer import OptimizerLoad, has_torch_layout
from fabric._checkpoint.restore_values import ValueLoader
from fabric._checkpoint.staging import Source
from fabric._checkpoint.version import KEY
from fabric._core import shards, tree
from fabric._core.callsite import warn
from fabric._data.loader import FabricLoader
from fabric._data.setup import LoaderSetup
from fabric._parallel.optim import parameters_of
from fabric._step import progress
from fabric._step.engine import GradientEngine
from fabric._step.module import original
from fabric._step.optimizer import find_record
from fabric.errors import CheckpointError, CheckpointKeyError

_PLAIN_CONTAINERS = (dict, list, OrderedDict, defaultdict, Counter)


class Restore:
    """One load: a `plan_` method, then `attempt`, then `apply` (or `undo`, if a rank has failed).

    Planning raises if the checkpoint does not fit. It changes only the order within an optimizer's groups.
    """

    def __init__(self, source: Source, engine: GradientEngine, loaders: LoaderSetup) -> None:
        self._source, self._engine = source, engine
        self._loaders = loaders
        self._modules: list[ModuleLoad] = []
        self._objects: list[ObjectLoad] = []
        self._optimizer_loads: list[OptimizerLoad] = []
        self._reloads: list[OptimizerLoad] = []
        self._attempts: list[tuple[Callable[[], undo.Undo], Callable[[], Any]]] = []
        """The changes of values that may fail, each with the function that makes its backup."""
        self._changes: list[Callable[[], Any]] = []
        self._undos: list[undo.Undo] = []
        self._streams = False
        self._values = ValueLoader(source.strict)
        self._optimizers: dict[str, Optimizer] = {}
        self._training_state: dict[str, Any] | None = None
        self._omissions = Omissions()
        self._has_whole_optimizers = False

    def plan_state(self, state: Any, saved: Any) -> dict[Any, Any]:
        """Plan the load of a state dict of objects. Returns, on the CPU, the saved entries that `state` lacks."""
        source = self._source
        if not isinstance(saved, Mapping):
            raise CheckpointError(f"{source.name} holds a {type(saved).__name__}, not a dict. Use torch.load().")
        self._omissions = Omissions.of(saved)
        self._has_whole_optimizers = KEY in saved  # fabric has written it
        optimizer_order.follow_saved_order(source, state, saved, self._undos)
        unused = self._plan_container(state, {key: value for key, value in saved.items() if key != KEY}, ())
        if self._optimizers and KEY in saved:
            self._plan_training_state(saved[KEY])
        return source.read(unused)

    def _plan_training_state(self, saved: dict[str, Any]) -> None:
        """Of the ranks' parts, read only this rank's. Others are looked at only if the ranks have changed."""
        source, strategy = self._source, self._engine.strategy
        ranks = list(saved["ranks"])
        own = strategy.global_rank if len(ranks) == strategy.world_size else 0
        ranks[own] = source.read(ranks[own])
        self._training_state = {**saved, "ranks": ranks}
        for name, optimizer in self._optimizers.items():
            common = saved["optimizers"].get(name)
            if common is None or find_record(optimizer) is None:
                continue
            common.update({key: source.read(part) for key, part in common.items() if key != "gradients"})
            parameters = parameters_of(optimizer)
            for part in (common, ranks[own]["optimizers"][name]):
                for index, gradient in part.get("gradients", {}).items():
                    at = (KEY, "optimizers", name, "gradients", index)
                    if index >= len(parameters):
                        raise source.mismatch(at, f"belongs to none of the optimizer's {len(parameters)} parameters")
                    if not nn.parameter.is_lazy(parameters[index]):
                        source.check_shape(parameters[index], gradient, at)
            for index, gradient in common.get("gradients", {}).items():
                common["gradients"][index] = source.read_like(gradient, parameters[index], keep=False)

    def _plan_container(self, state: Any, saved: Any, path: tree.Path) -> dict[Any, Any]:
        source = self._source
        saved_items = tree.children(saved)
        if saved_items is None or isinstance(state, Mapping) != isinstance(saved, Mapping):
            raise source.mismatch(path, f"is a {type(saved).__name__} there, but a {type(state).__name__} here")
        wanted = dict(tree.children(state) or ())
        unused = dict(saved_items)
        omitted = self._omissions.inside(path)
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
            self._values.keep_keys(value, self._omissions.inside(at))
            if _loads_in_place(value) or (immutable and isinstance(value, Tensor)):
                self.plan_object(value, saved_value, at)
            elif _contains_object(value):
                if unused_inside := self._plan_container(value, saved_value, at):
                    unused[key] = unused_inside
            elif not immutable:
                staged = source.stage(saved_value, tensors.by_path(value, at), at)
                self._plan_value(state, value, partial(self._values.assign, state, key, staged))
            elif isinstance(value, dict | list) and isinstance(value, type(saved_value)):
                staged = source.stage(saved_value, tensors.by_path(value, at), at)
                self._plan_value(value, value, partial(self._values.fill, value, staged))
            elif value != saved_value:
                raise source.mismatch(
                    at, f"lies in a {type(state).__name__}, which cannot be changed; use a list or a dict"
                )
        return unused

    def _plan_value(self, container: Any, value: Any, change: Callable[[], Any]) -> None:
        if all(type(inner) in _PLAIN_CONTAINERS for inner in (container, *undo.containers_in(value))):
            self._changes.append(change)
        else:
            self._attempts.append((partial(undo.of_value, container, value), change))

    def plan_object(self, value: Any, saved: Any, path: tree.Path = ()) -> None:
        """Plan the load into a module, an optimizer, or another object that keeps its identity."""
        source = self._source
        omitted = self._omissions.inside(path)
        if isinstance(value, nn.Module):
            self._modules.append(ModuleLoad(source, original(value), saved, path, omitted))
        elif isinstance(value, Optimizer) and has_torch_layout(saved):
            record = find_record(value)
            if record is not None and not self._has_whole_optimizers:
                record.step.check_is_whole(saved)
            owns = (lambda parameter: True) if record is None else record.step.owns
            self._optimizer_loads.append(OptimizerLoad(source, value, saved, path, owns))
        elif isinstance(value, torch.Generator):
            source.check_shape(value.get_state(), saved, path)
            restore = partial(value.set_state, value.get_state())
            self._attempts.append((lambda: restore, partial(value.set_state, source.read(saved))))
        elif isinstance(value, Tensor):
            source.check_shape(value, saved, path)
            values = source.read_like(saved, value, keep=False)
            if can_copy(value, values):
                self._changes.append(partial(value.copy_, values))
            else:
                self._attempts.append((partial(undo.of_tensors, [value]), partial(value.copy_, values)))
        elif isinstance(value, FabricLoader):
            self._objects.append(LoaderLoad(source, value, saved, path, omitted))
        else:
            self._objects.append(ObjectLoad(source, value, saved, path, omitted))
        if isinstance(value, Optimizer):
            self._optimizers[optimizer_name(path)] = value

    def plan_weights(self, module: nn.Module, saved: Any, rename: Rename | None, holds_adapter: bool) -> None:
        """Plan `load_raw` into a module, whose keys may differ from those in the file."""
        module = original(module)
        omitted: set[str] = set()
        if isinstance(saved, Mapping):
            saved, omitted = key_matching.match(saved, module, rename, holds_adapter)
        self._modules.append(ModuleLoad(self._source, module, saved, (), omitted, streams=True))
        self._streams = True

    def planned_tensors(self) -> set[Tensor]:
        """The parameters and buffers that the load will fill."""
        return {tensor for load in self._modules for tensor in load.targets.values()}

    def attempt(self) -> None:
        """Make the changes that may fail, each after its backup."""
        for load in self._objects:
            self._undos.append(load.undo)
            load.attempt()
        for module_load in self._modules:
            self._values.mark_filled(module_load.targets.values())
        with torch.no_grad():
            for back_up, change in self._attempts:
                self._undos.append(back_up())
                change()
            after_modules = [load for load in self._optimizer_loads if load.has_own_code]
            before_modules = [load for load in self._optimizer_loads if not load.has_own_code]
            self._reloads = [load for load in before_modules if load.has_meta_parameters]
            # `load_raw` takes no memory beside the model's, and so makes no backup.
            modules = [load for load in self._modules if not self._streams and (after_modules or load.may_fail())]
            self._modules = [load for load in self._modules if load not in modules]
            attempted: list[OptimizerLoad | ModuleLoad] = [*before_modules, *modules, *after_modules]
            for attempt in attempted:
                self._undos.append(attempt.back_up())
                attempt.apply()
                if isinstance(attempt, ModuleLoad):
                    self._values.mark_filled(attempt.targets.values())

    def undo(self) -> None:
        """Put back what planning and `attempt` have changed."""
        failures = []
        while self._undos:
            try:
                self._undos.pop()()
            except Exception as error:
                failures.append(f"{type(error).__name__}: {error}")
        if failures:
            warn(
                f"After a failed load, an object did not take its earlier state back, and may be changed. {failures[0]}"
            )

    def apply(self) -> None:
        """Make the remaining changes. An optimizer's state goes to where its parameters are once they have memory."""
        self._undos.clear()
        with torch.no_grad():
            for module_load in self._modules:
                module_load.apply()
                self._values.mark_filled(module_load.targets.values())
            for optimizer_load in self._reloads:
                optimizer_load.apply()
            for change in self._changes:
                change()
        for object_load in self._objects:
            object_load.finish()
        self._restore_training_state()

    def _restore_training_state(self) -> None:
        engine, extras = self._engine, self._training_state
        for name, optimizer in self._optimizers.items():
            if (record := find_record(optimizer)) is not None:
                ranks = [own["optimizers"].get(name) for own in extras["ranks"]] if extras else []
                progress.restore(engine, record, extras["optimizers"].get(name) if extras else None, ranks)
        if extras:
            if engine.loss_scale and extras["loss_scale"]:
                engine.loss_scale.load_state_dict(extras["loss_scale"])
            engine.strategy.rank_random.load_state_dicts([own["random"] for own in extras["ranks"]])
            same_size = len(extras["ranks"]) == engine.strategy.world_size
            own = extras["ranks"][engine.strategy.global_rank if same_size else 0]
            if "loaders" in own:
                self._loaders.load_state_dict(own["loaders"])


def _loads_in_place(value: Any) -> bool:
    """Whether a load must keep this very object, because training refers to it."""
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or shards.is_sharded(value) or (value.requires_grad and value.is_leaf)
    return is_stateful(value) or isinstance(value, torch.Generator)


def _contains_object(value: Any) -> bool:
    """Whether a dict, list or tuple holds, at any depth, something that loads in place."""
    if not isinstance(value, Mapping | list | tuple) or plain_data.is_plain(value):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return any(_loads_in_place(item) or _contains_object(item) for item in items)
