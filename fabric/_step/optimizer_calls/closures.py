"""`optimizer.step(closure)`. The optimizer decides when its closure runs, and how often."""

from collections.abc import Callable
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards
from fabric._step.optimizer_calls.other_methods import before_own_code, weight_versions
from fabric._step.stepper import Stepper


class _Overflow(BaseException):
    """Leaves an optimizer's `step` from inside its closure. No `except Exception` of the optimizer's can catch it."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


def step_with_closure(stepper: Stepper, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the optimizer's own `step` with the user's arguments, among which is a closure."""
    return _step(stepper, *_split_off_closure(step, args, kwargs))


def step_on_fast_path(stepper: Stepper, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same where there is nothing to do, unless the closure gives the job's first `weight`, which ends that."""
    call_step, closure = _split_off_closure(step, args, kwargs)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if not stepper.engine.fast_path:
            stepper.make_final()
        return loss

    result = call_step(evaluate)
    if not stepper.engine.fast_path:
        stepper.after_step()
    return result


def _split_off_closure(
    step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Callable[..., Any]], Any], Callable[..., Any]]:
    """A function that takes the step with a given closure, and the user's closure."""
    if args and callable(args[0]):
        return lambda closure: step(closure, *args[1:], **kwargs), args[0]
    return lambda closure: step(*args, **kwargs | {"closure": closure}), kwargs["closure"]


def _step(stepper: Stepper, call_step: Callable[[Callable[..., Any]], Any], closure: Callable[..., Any]) -> Any:
    """The step alternates between the optimizer's code and the closure. `between` is open during the former."""
    engine, record, scaled, between = stepper.engine, stepper.record, stepper.scaled, ExitStack()
    before_own_code(stepper)
    versions, evaluations = weight_versions(stepper), 0

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal evaluations
        between.close()
        evaluations += 1
        if scaled and evaluations > 1:
            raise scaled.cannot_skip(" evaluates its closure several times a step")
        if scaled and weight_versions(stepper) != versions:
            raise scaled.cannot_skip(" changes weights before its closure has given gradients")
        backwards = engine.backwards
        loss = closure(*args, **kwargs)
        if engine.backwards == backwards and isinstance(loss, Tensor) and loss.requires_grad:
            # The optimizer may run the backward pass itself, and needs the graph for that.
            loss = _mean_loss(stepper, loss.detach(), None) + (loss - loss.detach())
            if not scaled:
                return loss
            stepper.make_final()
        else:
            stepper.make_final()
            loss = _mean_loss(stepper, loss, _share_of_weights(stepper))
        if scaled and scaled.overflowed():
            raise _Overflow(loss)
        between.enter_context(stepper.updating())
        return loss

    def run() -> Any:
        with between:
            between.enter_context(record.step.running_own_code())
            return call_step(evaluate)

    try:
        return record.step.step(run)
    except _Overflow as overflow:
        record.skipped = True
        return overflow.loss


def _share_of_weights(stepper: Stepper) -> Tensor | None:
    """This rank's sum of weights over the ranks' mean sum, or None if the closure gave no weights."""
    for state in stepper.record.states:
        if state.weight_sum is not None and state.normalizer is not None:
            return state.weight_sum / state.normalizer
    return None


def _mean_loss(stepper: Stepper, loss: Any, share: Tensor | None) -> Any:
    """All ranks get the same loss, so that an optimizer that branches on it, as LBFGS does, stays in step."""
    comm = stepper.engine.strategy.mesh.gradient_comm
    if comm.size == 1 or not isinstance(loss, Tensor | Real):
        return loss
    loss = shards.full_tensor(torch.as_tensor(loss).detach()).clone()
    if share is None and (batch_share := stepper.engine.strategy.comm.batch_share.value) is not None:
        share = loss.new_full((), batch_share)
    return comm.all_reduce(loss if share is None else torch.where(share.to(loss) > 0, loss * share.to(loss), 0))
