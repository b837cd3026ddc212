"""An optimizer's methods beyond torch's, such as SAM's `first_step` or a schedule-free optimizer's `eval`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch.optim import Optimizer

from fabric._core.tensors import torch_private
from fabric._step.gradients.grad_state import Phase
from fabric._step.stepper import Stepper


def wrap_method(stepper: Stepper, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
    """What a set-up optimizer has in place of its method `own`."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if stepper.engine.fast_path or stepper.record.is_running:
            return own(*args, **kwargs)
        result = _call(stepper, name, lambda: own(*args, **kwargs))
        is_context = isinstance(result, AbstractContextManager) and not isinstance(result, Optimizer)
        return _MethodContext(result, partial(_call, stepper, name)) if is_context else result

    return method


def _call(stepper: Stepper, name: str, call: Callable[[], Any]) -> Any:
    """Run the optimizer's code on final gradients, and have the strategy follow any change of the weights."""
    record, scaled = stepper.record, stepper.scaled
    has_gradients = any(state.is_pending for state in record.states)
    before_own_code(stepper)
    versions = weight_versions(stepper)
    in_fp32 = scaled.updating() if scaled and not has_gradients else nullcontext()
    with record.running(), record.step.running_own_code(), in_fp32:
        result = call()
    has_stepped = has_gradients and weight_versions(stepper) != versions
    if scaled and has_stepped:
        raise scaled.cannot_skip(f".{name}() changes weights while there are gradients", ", or call it after step()")
    record.step.after_update_outside_step(name, has_stepped)
    return result


def before_own_code(stepper: Stepper) -> None:
    """The optimizer's code may read gradients and change weights from its first line."""
    if any(state.phase is Phase.ACCUMULATING for state in stepper.record.states):
        stepper.make_final()
    stepper.before_changing_weights()


def weight_versions(stepper: Stepper) -> list[int]:
    """Numbers that change whenever a parameter is written in place."""
    return torch_private.versions(stepper.record.parameters)


class _MethodContext:
    """A context that a method has returned, as for `with optimizer.averaged():`. Its two ends are such methods too."""

    def __init__(self, context: AbstractContextManager[Any], call_method: Callable[[Callable[[], Any]], Any]) -> None:
        self._context, self._call_method = context, call_method

    def __enter__(self) -> Any:
        return self._call_method(self._context.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._call_method(lambda: self._context.__exit__(*error))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
