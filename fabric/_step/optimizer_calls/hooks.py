"""A step that has hooks of its own, or that is taken inside a gradient hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fabric._core.tensors import torch_private
from fabric._step.stepper import Stepper, has_closure
from fabric.errors import UsageError

_Step = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def step_with_hooks(stepper: Stepper, step: _Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Take a step by way of `step(args, kwargs)`, which knows nothing of hooks."""
    if torch_private.is_inside_backward():
        _prepare_step_inside_backward(stepper)
    if any(torch_private.step_hooks(stepper.record.optimizer)):
        return _step_between_hooks(stepper, step, args, kwargs)
    return step(args, kwargs)


def _prepare_step_inside_backward(stepper: Stepper) -> None:
    """A hook steps a parameter as soon as it has its gradient, which no reduction has seen yet."""
    if stepper.scaled or stepper.engine.weights:
        factor = "fp16's loss scale" if stepper.scaled else "a `weight`"
        raise UsageError(
            f"{type(stepper.record.optimizer).__name__}.step() was called inside a backward pass, but {factor} can "
            "be taken out only once the pass has ended. Step after fabric.backward(), or use 'bf16-mixed' and "
            "divide the loss yourself."
        )
    for state in stepper.record.states:
        state.record_set_by_hand()


def _step_between_hooks(stepper: Stepper, step: _Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch would run the user's step hooks where ZeRO hides gradients, and fp32 stand-ins take the update."""
    optimizer = stepper.record.optimizer
    pre_hooks, post_hooks = torch_private.step_hooks(optimizer)
    if not has_closure(args, kwargs):
        stepper.make_final("a step's hooks")
        if stepper.scaled and stepper.scaled.decide() is True:
            return step(args, kwargs)  # which skips it, hooks and all
        stepper.before_changing_weights()
    for hook in list(pre_hooks.values()):
        if (changed := hook(optimizer, (optimizer, *args), kwargs)) is not None:
            args, kwargs = tuple(changed[0][1:]), changed[1]
    with _emptied(pre_hooks), _emptied(post_hooks):
        result = step(args, kwargs)
    if stepper.record.skipped is not True:
        for hook in list(post_hooks.values()):
            hook(optimizer, (optimizer, *args), kwargs)
    return result


@contextmanager
def _emptied(hooks: dict[int, Any]) -> Iterator[None]:
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)
