"""Turning the caller's state into the tree that is saved: each object is replaced by its state dict.

No tensor is copied here, so the tree's tensors are still live, and may be DTensors. Capturing an optimizer or a loader
can be a collective. So when the user's code fails on one rank, that rank goes on, and the error is raised on all ranks
at the end.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.format.nesting import check_nesting, is_flat
from fabric._checkpoint.format.version import KEY, VERSION
from fabric._core.tensors import quantized, shards, tree
from fabric._core.tensors.torch_private import uncompiled
from fabric._data.loader import FabricLoader
from fabric._data.setup import LoaderSetup
from fabric._parallel.placement import is_empty
from fabric._step import progress
from fabric._step.engine import GradientEngine
from fabric._step.gradients.registry import OptimizerRecord
from fabric._step.module import FabricModule, original
from fabric._step.optimizer import find_record
from fabric.errors import ConfigError, MismatchError, UsageError

Filter = Mapping[str, Callable[[str, Any], bool]]
KERNEL_OPTIONS = {"foreach", "fused", "capturable"}
"""The options of an optimizer that depend on the device and not on the run. They are neither compared nor loaded."""


def is_stateful(value: Any) -> bool:
    """Whether an object has `state_dict` and `load_state_dict`."""
    kind = type(value)
    return not isinstance(value, type) and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def without_compile_prefix(key: str) -> str:
    """A state dict's key without the `_orig_mod.` that `torch.compile` adds."""
    return key.replace("_orig_mod.", "")


def live_state_dict(module: nn.Module) -> Any:
    """A module's state dict with `keep_vars=True`, which shows tied weights, if its `state_dict` takes that."""
    arguments = inspect.getfullargspec(module.state_dict)
    if arguments.varkw or "keep_vars" in arguments.args + arguments.kwonlyargs:
        return module.state_dict(keep_vars=True)
    return module.state_dict()


def optimizer_name(path: tree.Path) -> str:
    """An optimizer's key in `__fabric__`: its path in the state."""
    return "/".join(map(str, path))


def check_state(state: Any) -> None:
    """Raise unless `state` is a dict that can be saved."""
    if not isinstance(state, Mapping):
        raise ConfigError(f"The state must be a dict, but is a {type(state).__name__}. Write {{'model': model}}, say.")
    if KEY in state:
        raise ConfigError(f"The state's key {KEY!r} is fabric's own. Use another.")
    try:
        check_nesting(state)
    except ValueError as error:
        raise ConfigError(f"The state cannot be saved or loaded, since {error}.") from None


class Capture:
    """The capture of one state. All ranks call `run`."""

    def __init__(self, engine: GradientEngine, loaders: LoaderSetup, with_metrics: bool = True) -> None:
        """`with_metrics` adds the running sums of the torchmetrics in modules that were not set up."""
        self._engine, self._strategy = engine, engine.strategy
        self._loaders, self._with_metrics = loaders, with_metrics
        self._set_up = {parameter for grad_sync in engine.registry.grad_syncs for parameter in grad_sync.parameters}
        self._errors: list[Exception] = []
        self._optimizers: dict[str, tuple[Any, Any]] = {}
        """For each optimizer, its step in progress: the part that all ranks have in common, and this rank's own."""
        self._records: list[OptimizerRecord] = []
        self._detach = functools.cache(_detach)  # cached, so that tied weights stay one tensor
        self.parameters: dict[str, Tensor] = {}
        """The set-up parameters of the state's modules, by names such as `model.head.weight`."""
        self.job_paths: set[tree.Path] = {(KEY,)}
        """Where the tree has what is one for the whole job: set-up parameters, optimizers and loaders."""

    def run(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The tree. What each rank adds to `__fabric__` is gathered, so that is complete only on rank 0."""
        # A NaN gradient norm that has not been reported yet must stop the save, or it would replace a good checkpoint.
        self._strategy.comm.run_or_raise_all(lambda: self._engine.late_checks.check(wait=True))
        saved = {key: self._capture(value, (key,)) for key, value in state.items()}
        self._deferring_errors(self._check_steps_are_complete)
        self._strategy.comm.propagate_error(self._errors[0] if self._errors else None)
        if self._errors:
            raise self._errors[0]
        self._check_same_steps()
        # Where only some ranks train, a save by all of them has an engine with no optimizer, and other strategies.
        if self._strategy.name == "ddp_sharded" and self._engine.has_optimizer():
            from fabric._checkpoint.state import zero_shards

            self.job_paths.update(zero_shards.merge(saved, self._strategy.comm))
        if self._optimizers:
            saved[KEY] = self._training_state()
        if self._strategy.shards_model:
            saved = tensors.map_once(shards.reduce_partial, saved)
        return saved

    def affected_optimizers(self) -> list[OptimizerRecord]:
        """The set-up optimizers that are in the state, or that step its parameters."""
        saved = set(self.parameters.values())
        records = self._engine.registry.optimizers
        return [record for record in records if record in self._records or not saved.isdisjoint(record.parameters)]

    def _check_same_steps(self) -> None:
        """An interrupt that nothing has held may have come before the step on one rank, and after it on another."""
        records = self.affected_optimizers() if self._strategy.shards_model else self._records
        steps: dict[int, int] = {}  # a dropped optimizer may have been collected on some ranks only
        for theirs in self._strategy.comm.distinct_objects({record.number: record.steps for record in records}):
            for number, count in theirs.items():
                if steps.setdefault(number, count) != count:
                    raise MismatchError(
                        f"An optimizer has taken {steps[number]} step(s) on one rank and {count} on another, so the "
                        "ranks have no one state to save. Resume from the last checkpoint."
                    )

    def _check_steps_are_complete(self) -> None:
        for record in self.affected_optimizers():
            if record.is_half_stepped:
                raise UsageError(
                    f"An interrupt has ended {type(record.optimizer).__name__}.step() half-way, so only some weights "
                    "may have been updated, and they are not saved. Resume from the last checkpoint."
                )

    def _capture(self, value: Any, path: tree.Path) -> Any:
        if isinstance(value, int | float | str) or is_flat(value):
            return value
        if isinstance(value, nn.Module):
            return self._capture_module(value, path)
        if isinstance(value, Optimizer):
            return self._capture_optimizer(value, path)
        strategy = self._strategy
        if isinstance(value, FabricLoader):
            self.job_paths.add(path)
            if value._source.per_rank and strategy.world_size > 1:
                states = strategy.comm.all_gather_object((strategy.data_rank, value.state_dict()))
                return {**states[0][1], "ranks": list(dict(states).values())}
        if is_stateful(value):
            return self._deferring_errors(value.state_dict)
        if isinstance(value, torch.Generator):
            return value.get_state()
        if isinstance(value, Mapping) and not isinstance(value, collections.Counter):
            items = [(key, self._capture(inner, (*path, key))) for key, inner in value.items()]
            return tree.rebuild(value, items) if type(value) is collections.OrderedDict else dict(items)
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [(index, self._capture(inner, (*path, index))) for index, inner in enumerate(value)]
            return tree.rebuild(value, items)
        return value.detach() if isinstance(value, Tensor) and not value.is_leaf else value

    def _capture_module(self, module: nn.Module, path: tree.Path) -> Any:
        parameters = dict(original(module).named_parameters())
        self._deferring_errors(_check_has_values, module, parameters, path)
        module = original(module)
        set_up = {name: parameter for name, parameter in parameters.items() if parameter in self._set_up}
        self.parameters |= {".".join(map(str, (*path, without_compile_prefix(n)))): p for n, p in set_up.items()}
        saved = live_state_dict(module)
        for key, value in saved.items():
            if isinstance(value, Tensor) and value in self._set_up:
                self.job_paths.add((*path, without_compile_prefix(key)))
        saved = self._averaged(tree.map_tensors(self._detach, saved))
        if self._with_metrics and not set_up:
            from fabric._checkpoint.state.metrics import metric_states

            saved.update(tree.map_tensors(self._detach, metric_states(module)))
        if any(key != without_compile_prefix(key) for key in saved):
            for key in list(saved):  # all of them, to keep their order
                saved[without_compile_prefix(key)] = saved.pop(key)
        return saved

    def _capture_optimizer(self, optimizer: Optimizer, path: tree.Path) -> Any:
        record = find_record(optimizer)
        if record is None:  # it was not set up
            self._optimizers[optimizer_name(path)] = None, None
            return self._with_plain_shards(optimizer.state_dict())
        self._records.append(record)
        self.job_paths.add(path)
        self._optimizers[optimizer_name(path)] = progress.capture(self._engine, record)
        return self._averaged(self._with_plain_shards(record.optimizer.state_dict()))

    def _with_plain_shards(self, state_dict: Any) -> Any:
        if self._strategy.shards_model:
            from fabric._quantization.optimizer_state import with_plain_shards

            return with_plain_shards(state_dict, self._strategy.comm.all_gather_object)
        return state_dict

    def _averaged(self, state_dict: Any) -> Any:
        if self._strategy.replicas_differ:
            from fabric._checkpoint.state.averaging import average_over_ranks

            return average_over_ranks(state_dict, self._strategy.comm)
        return state_dict

    def _training_state(self) -> dict[str, Any]:
        """What an exact resume needs beside the state dicts. docs/contributing/checkpoint-format.md lists its keys."""
        engine, strategy = self._engine, self._strategy
        strategy.check_can_save()
        this_rank = {
            "random": strategy.rank_random.state_dict(),
            "loaders": self._loaders.state_dict(),
            "optimizers": {name: own for name, (_, own) in self._optimizers.items()},
        }
        return {
            "version": VERSION,
            "loss_scale": engine.loss_scale and engine.loss_scale.state_dict(),
            "optimizers": {name: common for name, (common, _) in self._optimizers.items()},
            "ranks": strategy.comm.gather_object(this_rank),
        }

    def _deferring_errors(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._errors.append(error)
            return None


def _detach(tensor: Tensor) -> Tensor:
    return tensor if nn.parameter.is_lazy(tensor) else tensor.detach()


def _check_has_values(module: nn.Module, parameters: Mapping[str, Tensor], path: tree.Path) -> None:
    wrapper = uncompiled(module)
    if isinstance(wrapper, FabricModule) and wrapper._fabric_grad_sync.needs_init:
        from fabric._setup.materialize import check_initialized

        check_initialized(wrapper.module)
    for name, parameter in parameters.items():
        if shards.is_sharded(parameter) and quantized.is_quantized_wrapper(shards.to_local(parameter)):
            raise UsageError(
                f"{tree.show_path((*path, name), 'state')} is a DTensor of quantized shards, which could not be loaded "
                "again. Shard a quantized model with strategy='fsdp', or save it before it is quantized."
            )
    if empty := [name for name, parameter in parameters.items() if is_empty(parameter)]:
        raise UsageError(
            f"{tree.show_path((*path, empty[0]), 'state')} is on the meta device, so it has no values to save. "
            "Set the model up, or load it, first."
        )
