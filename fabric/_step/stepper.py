"""Clipping and stepping: the calls of one set-up optimizer that need final gradients.

The optimizer keeps control. It decides when its closure runs, and it may step through other methods than `step`. The
one rule is that gradients are final before it uses them, and that no weight changes on gradients that have overflowed.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fabric._core import shards, torch_private
from fabric._parallel.grad_sync import unsupported_in_join
from fabric._step import clip
from fabric._step.access import AccessWatcher
from fabric._step.engine import GradientEngine
from fabric._step.fp32_step import stepping_in_fp32
from fabric._step.grad_state import Phase
from fabric._step.operand_modes import operand_modes
from fabric._step.registry import OptimizerRecord
from fabric.errors import UsageError

_NO_LOSS_SCALE = "Use precision='bf16-mixed' or '32-true'."


class _Overflow(BaseException):
    """Leaves an optimizer's `step` from inside its closure. No `except Exception` of the optimizer's can catch it."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Stepper:
    """Takes the steps of one optimizer, off the engine's fast path."""

    def __init__(self, engine: GradientEngine, record: OptimizerRecord) -> None:
        self._engine, self._record = engine, record
        self._name = type(record.optimizer).__name__

    def finalize(self) -> None:
        """Make the optimizer's gradients final."""
        engine, record = self._engine, self._record
        if engine.registry.has_changed(record):
            engine.assign(record)
        if record.step.needs_all_ranks and any(state.grad_sync.in_join for state in record.states):
            raise unsupported_in_join(f"strategy={engine.strategy.name!r}, whose optimizer step needs all ranks")
        if not engine.fast_path:
            engine.finalizer.before_use(record.states, record.number)

    def _gradients(self) -> dict[Tensor, Tensor]:
        found = {p: grad for state in self._record.states for p, grad in state.gradients().items()}
        return {parameter: found[parameter] for parameter in self._record.parameters if parameter in found}

    def _overflowed(self) -> Tensor | None:
        """Whether final gradients have overflowed, or None if there is no loss scale."""
        flags = [state.overflowed for state in self._record.states if state.overflowed is not None]
        return torch.stack(flags).any() if flags else None

    @staticmethod
    def clip(
        steppers: Iterable["Stepper"],
        max_value: float | None,
        max_norm: float | None,
        order: float,
        must_be_finite: bool | None,
    ) -> Tensor:
        """Clip the gradients of one or more optimizers by their joint norm. See `Fabric.clip_gradients`."""
        # In the order of set-up, which is the same on all ranks.
        steppers = sorted(steppers, key=lambda stepper: stepper._record.number)
        engine = steppers[0]._engine
        comm = engine.strategy.comm
        if any(stepper._engine is not engine for stepper in steppers):
            raise UsageError("These optimizers were set up by different Fabrics. Set all of them up with the same one.")
        by_parameter: dict[Tensor, Tensor] = {}  # so that a parameter of two optimizers counts, and is clipped, once
        for stepper in steppers:
            stepper.finalize()
        for stepper in steppers:
            by_parameter |= stepper._gradients()
        gradients = by_parameter.values()
        states = dict.fromkeys(state for stepper in steppers for state in stepper._record.states)
        with torch.no_grad():
            norm = clip.total_norm(gradients, order, comm)
            if must_be_finite:
                comm.flush_graph()
                clip.require_finite(norm)
            elif engine.loss_scale:
                overflowed = ~norm.isfinite()
                for state in states:
                    state.record_overflow(overflowed)
            elif must_be_finite is None:
                engine.late_checks.add(norm, clip.require_finite)
            clip.clip_(gradients, norm, max_norm, max_value)
        for state in states:
            state.copy_back_to_fp16()
        return norm

    # Stepping

    def step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Take a step by way of the optimizer's own `step`, with the arguments that the user gave."""
        engine, record = self._engine, self._record
        if torch_private.is_inside_backward():
            self._prepare_step_inside_backward()
        record.skipped = False
        with record.running():
            if any(torch_private.step_hooks(record.optimizer)):
                result = self._step_between_hooks(step, args, kwargs)
            else:
                result = self._step(step, args, kwargs)
        for state in record.states:
            state.record_step(record.number)
        record.stepped_at = engine.backwards
        engine.strategy.accelerator.end_step()
        return result

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and callable(args[0]):
            return self._step_with_closure(lambda closure: step(closure, *args[1:], **kwargs), args[0])
        if (closure := kwargs.get("closure")) is not None:
            return self._step_with_closure(lambda closure: step(*args, **kwargs | {"closure": closure}), closure)
        return self._step_without_closure(lambda: step(*args, **kwargs))

    def _step_between_hooks(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch would run the user's step hooks where ZeRO hides gradients, and fp32 stand-ins take the update."""
        optimizer = self._record.optimizer
        pre_hooks, post_hooks = torch_private.step_hooks(optimizer)
        if not (args and callable(args[0])) and kwargs.get("closure") is None:
            self.finalize()
            overflowed = self._overflowed()
            if overflowed is not None and not self._can_skip_on_device() and overflowed:
                return self._step(step, args, kwargs)  # which skips it, hooks and all
            self._before_changing_weights()
        for hook in list(pre_hooks.values()):
            if (changed := hook(optimizer, (optimizer, *args), kwargs)) is not None:
                args, kwargs = tuple(changed[0][1:]), changed[1]
        with _emptied(pre_hooks), _emptied(post_hooks):
            result = self._step(step, args, kwargs)
        if self._record.skipped is not True:
            for hook in list(post_hooks.values()):
                hook(optimizer, (optimizer, *args), kwargs)
        return result

    def _before_changing_weights(self) -> None:
        for grad_sync in dict.fromkeys(state.grad_sync for state in self._record.states):
            grad_sync.before_step()

    def _operand_modes(self) -> ExitStack:
        return operand_modes(self._record.optimizer, scales_loss=self._engine.loss_scale is not None)

    def _prepare_step_inside_backward(self) -> None:
        """A hook steps a parameter as soon as it has its gradient, which no reduction has seen yet."""
        if self._engine.loss_scale or self._engine.uses_weights:
            factor = "fp16's loss scale" if self._engine.loss_scale else "a `weight`"
            raise UsageError(
                f"{self._name}.step() was called inside a backward pass, but {factor} can be taken out only once the "
                "pass has ended. Step after fabric.backward(), or use 'bf16-mixed' and divide the loss yourself."
            )
        for state in self._record.states:
            state.record_set_by_hand()

    def _step_without_closure(self, call_step: Callable[[], Any]) -> Any:
        record = self._record
        self._engine.noise.before_step(record.states)
        self.finalize()
        overflowed = self._overflowed()
        skips_on_device = overflowed is not None and self._can_skip_on_device()
        if overflowed is not None:
            record.skipped = overflowed if skips_on_device else bool(overflowed)
        if record.skipped is True:
            return None
        if overflowed is not None and not skips_on_device:
            record.has_updated.update(id(parameter) for parameter in record.parameters if parameter.grad is not None)

        def update() -> Any:
            with self._updating(), _found_inf(record.optimizer, overflowed if skips_on_device else None):
                return call_step()

        return record.step.step(update)

    def _can_skip_on_device(self) -> bool:
        """Whether the optimizer's kernels can skip the step themselves, so that the host need not wait to know."""
        optimizer, record = self._record.optimizer, self._record
        if not (record.step.may_skip_on_device and torch_private.can_skip_step_on_device(optimizer)):
            return False
        for group in optimizer.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            if any(shards.to_local(parameter).is_cpu for parameter in stepped):
                return False
            # Fused SGD leaves a new momentum buffer uninitialized if it skips its step.
            if group.get("momentum") and not record.has_updated.issuperset(map(id, stepped)):
                return False
        return True

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """The context in which the optimizer uses final gradients to change the weights."""
        record = self._record
        self._before_changing_weights()
        gradients = self._gradients() if self._engine.loss_scale else {}
        in_fp16 = {p: grad for p, grad in gradients.items() if p.dtype == torch.float16}
        stand_ins = stepping_in_fp32(record.optimizer, in_fp16) if in_fp16 else nullcontext()
        with record.step.updating(), stand_ins, self._operand_modes():
            yield

    def _step_with_closure(self, call_step: Callable[[Callable[..., Any]], Any], closure: Callable[..., Any]) -> Any:
        """The step alternates between the optimizer's code and the closure. `between` is open during the former."""
        engine, record, between = self._engine, self._record, ExitStack()
        evaluations = 0

        def before_using_gradients() -> None:
            if engine.loss_scale:
                raise UsageError(
                    f"{self._name} changes weights before its closure has given gradients, so an overflow in fp16 "
                    f"could not skip its step. {_NO_LOSS_SCALE}"
                )
            self._before_changing_weights()

        def watch() -> None:
            watcher = AccessWatcher(record.parameters, self._finalize_if_needed, before_using_gradients)
            between.enter_context(self._operand_modes())
            between.enter_context(watcher)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluations
            between.close()
            evaluations += 1
            if evaluations > 1 and engine.loss_scale:
                raise UsageError(
                    f"{self._name} evaluates its closure several times a step, so an overflow in fp16 could not "
                    f"skip it. {_NO_LOSS_SCALE}"
                )
            backwards = engine.backwards
            loss = closure(*args, **kwargs)
            if engine.backwards == backwards and isinstance(loss, Tensor) and loss.requires_grad:
                # The optimizer may run the backward pass itself, and needs the graph for that.
                loss = self._mean_loss(loss.detach(), None) + (loss - loss.detach())
                if not engine.loss_scale:
                    watch()
                    return loss
            else:
                loss = self._finalize_and_average(loss)
            self.finalize()
            if self._overflowed():
                raise _Overflow(loss)
            between.enter_context(self._updating())
            return loss

        def run() -> Any:
            with between:
                watch()
                return call_step(evaluate)

        try:
            return record.step.step(run)
        except _Overflow as overflow:
            record.skipped = True
            return overflow.loss

    def _finalize_if_needed(self) -> None:
        """Code that merely looks at gradients, perhaps on one rank alone, must not start a reduction of old ones."""
        for state in self._record.states:
            is_new = not state.is_pending and state.has_gradients() and state.was_edited()
            if state.phase is Phase.ACCUMULATING or state.scale is not None or is_new:
                self.finalize()
                return

    def _finalize_and_average(self, loss: Any) -> Any:
        self.finalize()
        for state in self._record.states:
            if state.weight_sum is not None and state.normalizer is not None:
                return self._mean_loss(loss, state.weight_sum / state.normalizer)
        return self._mean_loss(loss, None)

    def _mean_loss(self, loss: Any, share: Tensor | None) -> Any:
        """All ranks get the same loss, so that an optimizer that branches on it, as LBFGS does, stays in step."""
        comm = self._engine.strategy.mesh.gradient_comm
        if comm.size == 1 or not isinstance(loss, Tensor | Real):
            return loss
        loss = shards.full_tensor(torch.as_tensor(loss).detach()).clone()
        if share is None and (batch_share := self._engine.strategy.comm.batch_share.value) is not None:
            share = loss.new_full((), batch_share)
        return comm.all_reduce(loss if share is None else torch.where(share.to(loss) > 0, loss * share.to(loss), 0))

    # Other methods

    def call_method(self, name: str, call: Callable[[], Any]) -> Any:
        """Call a method other than `step`, which may read gradients or change weights, or do neither."""
        engine, record = self._engine, self._record
        was_clipped = all(state.scaler_updated for state in record.states)

        def before_write() -> None:
            if engine.loss_scale and watcher.has_read and (not was_clipped or self._overflowed()):
                raise UsageError(
                    f"{self._name}.{name}() changes weights from gradients, but an overflow in fp16 can skip only "
                    f"step(). {_NO_LOSS_SCALE}"
                )
            self._before_changing_weights()

        watcher = AccessWatcher(record.parameters, self._finalize_if_needed, before_write)
        with record.running(), self._operand_modes(), watcher:
            result = call()
        if watcher.has_written:
            record.step.after_update_outside_step(name, watcher.has_read)
        return result


@contextmanager
def _emptied(hooks: dict[int, Any]) -> Iterator[None]:
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)


@contextmanager
def _found_inf(optimizer: Any, overflowed: Tensor | None) -> Iterator[None]:
    """Tell a fused optimizer of an overflow in the way that torch's GradScaler does."""
    if overflowed is None:
        yield
        return
    optimizer.grad_scale, optimizer.found_inf = None, overflowed.float()
    try:
        yield
    finally:
        del optimizer.grad_scale, optimizer.found_inf
