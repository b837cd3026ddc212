"""The set-up optimizer: an instance of the user's class that shares the original's `__dict__`.

Its methods are replaced in that dict, so the original is as safe to use as the new object.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fabric._core.process import interrupts
from fabric._core.tensors import torch_private
from fabric._parallel.optimizers.step import parameters_of, state_of
from fabric._step.engine import GradientEngine
from fabric._step.gradients.registry import OptimizerRecord
from fabric._step.stepper import Stepper, has_closure
from fabric.errors import UsageError

_STANDARD_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


class FabricOptimizer:
    """Mixed into the user's optimizer class."""

    _fabric_record: OptimizerRecord

    @property
    def step_was_skipped(self) -> bool:
        """Whether an overflow in fp16 skipped the last step. After a fused step, reading this waits for the device.

        Example:
            ```python
            optimizer.step()
            if not optimizer.step_was_skipped:
                scheduler.step()
            ```
        """
        return bool(self._fabric_record.skipped)

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "_optimizer"):  # unless the user's class has an attribute of that name
            return self._fabric_record.optimizer
        return getattr(self._fabric_record.optimizer, name)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._fabric_record.optimizer,)  # a pickle holds the original, and opens without fabric


def find_record(optimizer: Any) -> OptimizerRecord | None:
    """The record of a set-up optimizer, or of its original."""
    return getattr(optimizer, "__dict__", {}).get("_fabric_record")


def stepper_of(optimizer: Any, call: str) -> Stepper:
    """The stepper of a set-up optimizer, for a call that needs one."""
    if find_record(optimizer) is None:
        raise UsageError(
            f"{call} needs an optimizer that fabric.setup() returned, but got a {type(optimizer).__name__}."
        )
    return vars(optimizer)["_fabric_stepper"]


def wrap(record: OptimizerRecord, engine: GradientEngine, after_step: Callable[[], None] | None) -> Any:
    """Route the optimizer's methods through the engine, and return the set-up optimizer."""
    optimizer, stepper = record.optimizer, Stepper(engine, record)
    fields, other_names = vars(optimizer), _other_method_names(type(optimizer))
    # If another Fabric has set it up before, these are still the optimizer's own.
    own = fields.setdefault(
        "_fabric_own", {name: getattr(optimizer, name) for name in (*_STANDARD_METHODS, *other_names)}
    )
    own_step, own_zero_grad = engine.strategy.rank_random.for_step(own["step"]), own["zero_grad"]
    precision = engine.strategy.precision

    def step(*args: Any, **kwargs: Any) -> Any:
        torch_private.mark_step_called(optimizer)  # also if the step is skipped
        if record.is_running or (not engine.fast_path and engine.registry.is_stepped_by_wrapper(record)):
            return own_step(*args, **kwargs)
        if torch.compiler.is_compiling():  # which cannot trace a hold
            return counted_step(args, kwargs)
        with interrupts.during_step:
            return counted_step(args, kwargs)

    def counted_step(args: Any, kwargs: Any) -> Any:
        if precision.mixed:
            precision.check_stepped(parameters_of(optimizer))
        try:
            if engine.fast_path:
                has_arguments = args or kwargs
                result = _fast_step(stepper, own_step, args, kwargs) if has_arguments else own_step()
                record.stepped_at = engine.backwards
                if not engine.backwards:
                    record.note_stepped_gradients()
            else:
                result = _take_step(stepper, own_step, args, kwargs)
        except (KeyboardInterrupt, SystemExit):  # a second Ctrl-C, or the script's own signal handler
            record.is_half_stepped = True
            raise
        record.is_half_stepped = False
        engine.optimizer_steps += 1
        if after_step is not None:
            after_step()
        return result

    def zero_grad(*args: Any, **kwargs: Any) -> Any:
        if engine.fast_path:
            return own_zero_grad(*args, **kwargs)
        engine.before_zero_grad(record.states)
        with record.running(), record.step.running_own_code():
            return own_zero_grad(*args, **kwargs)

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        with record.running():
            return record.step.on_state_dict(own["state_dict"](*args, **kwargs))

    def load_state_dict(*args: Any, **kwargs: Any) -> Any:
        record.step.check_is_whole(args[0] if args else kwargs.get("state_dict"))
        with record.running(), stepper.scaled.loading() if stepper.scaled else nullcontext():
            result = own["load_state_dict"](*args, **kwargs)
        drop_foreign_state(record)
        return result

    def add_param_group(*args: Any, **kwargs: Any) -> Any:
        with record.running():
            result = own["add_param_group"](*args, **kwargs)
        engine.assign(record)
        return result

    replaced = {method.__name__: method for method in (step, zero_grad, state_dict, load_state_dict, add_param_group)}
    if other_names:
        from fabric._step.optimizer_calls.other_methods import wrap_method

        replaced |= {name: wrap_method(stepper, name, own[name]) for name in other_names}
    fields.update({name: functools.wraps(own[name])(method) for name, method in replaced.items()})
    fields.update(_fabric_record=record, _fabric_stepper=stepper)
    torch_private.hide_from_schedulers(step)
    kind: type = type(optimizer)
    wrapper: Any = object.__new__(_subclass(kind))
    wrapper.__dict__ = fields
    return wrapper


def _fast_step(stepper: Stepper, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A step with arguments, on the fast path."""
    if not has_closure(args, kwargs):
        return step(*args, **kwargs)
    from fabric._step.optimizer_calls.closures import step_on_fast_path

    return step_on_fast_path(stepper, step, args, kwargs)


def _take_step(stepper: Stepper, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Take a step off the fast path, by way of the optimizer's own `step`."""

    def call_step(args: Any, kwargs: Any) -> Any:
        if not has_closure(args, kwargs):
            return stepper.step(lambda: step(*args, **kwargs))
        from fabric._step.optimizer_calls.closures import step_with_closure

        return step_with_closure(stepper, step, args, kwargs)

    stepper.record.skipped = False
    with stepper.record.running():
        if torch_private.is_inside_backward() or any(torch_private.step_hooks(stepper.record.optimizer)):
            from fabric._step.optimizer_calls.hooks import step_with_hooks

            result = step_with_hooks(stepper, call_step, args, kwargs)
        else:
            result = call_step(args, kwargs)
    stepper.after_step()
    return result


def _other_method_names(kind: type) -> list[str]:
    """The methods that an optimizer has beyond torch's, such as SAM's `first_step` or schedule-free's `eval`."""
    names = [name for name in dir(kind) if not name.startswith("__") and not hasattr(Optimizer, name)]
    found = {name: inspect.getattr_static(kind, name) for name in names}
    functions = {name: value for name, value in found.items() if inspect.isfunction(value)}
    return [name for name, function in functions.items() if not function.__module__.startswith("torch.optim.")]


@functools.cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (FabricOptimizer, kind), {"__module__": kind.__module__})


def drop_foreign_state(record: OptimizerRecord) -> None:
    """Free the state of parameters that another rank steps."""
    state, held = state_of(record.optimizer), set(parameters_of(record.optimizer))
    for parameter in [key for key in state if isinstance(key, Tensor) and key in held]:
        if not record.step.owns(parameter):
            del state[parameter]
