"""Clipping and stepping: the calls of one set-up optimizer that need final gradients.

The optimizer keeps control. It decides when its closure runs, and it may step through other methods than `step`. The
one rule is that gradients are final before any of its code runs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric._parallel.grad_sync import unsupported_in_join
from fabric._step import clip
from fabric._step.engine import GradientEngine
from fabric._step.gradients.grad_state import Phase
from fabric._step.gradients.registry import OptimizerRecord
from fabric.errors import UsageError

if TYPE_CHECKING:
    from fabric._step.fp16.stepping import ScaledStep


class _Overflow(BaseException):
    """Leaves an optimizer's `step` from inside its closure. No `except Exception` of the optimizer's can catch it."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Stepper:
    """Takes the steps of one optimizer, off the engine's fast path."""

    def __init__(self, engine: GradientEngine, record: OptimizerRecord) -> None:
        self._engine, self._record = engine, record
        self.scaled: ScaledStep | None = None
        if engine.overflows:
            from fabric._step.fp16 import stepping

            self.scaled = stepping.ScaledStep(record)

    def _finalize(self, call: str = "optimizer.step") -> None:
        """Make the optimizer's gradients final."""
        engine, record = self._engine, self._record
        if engine.registry.has_changed(record):
            engine.assign(record)
        if record.step.needs_all_ranks and any(state.grad_sync.in_join for state in record.states):
            raise unsupported_in_join(f"strategy={engine.strategy.name!r}, whose optimizer step needs all ranks")
        if not engine.fast_path:
            engine.before_use(record, call)

    def _gradients(self) -> dict[Tensor, Tensor]:
        found = {p: grad for state in self._record.states for p, grad in state.gradients().items()}
        return {parameter: found[parameter] for parameter in self._record.parameters if parameter in found}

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
            stepper._finalize("clip_gradients")
        for stepper in steppers:
            by_parameter |= stepper._gradients()
        with torch.no_grad():
            norm = clip.total_norm(by_parameter.values(), order, comm)
            if must_be_finite:
                comm.flush_graph()
                clip.require_finite(norm)
            elif must_be_finite is None and not engine.overflows:
                engine.late_checks.add(norm, clip.require_finite)
            clip.clip_(by_parameter.values(), norm, max_norm, max_value)
        if engine.overflows:
            engine.overflows.after_clip([state for stepper in steppers for state in stepper._record.states], norm)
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
            state.record_step()
        record.stepped_at = engine.backwards
        engine.strategy.accelerator.end_step()
        return result

    def _step(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and callable(args[0]):
            return self._step_with_closure(lambda closure: step(closure, *args[1:], **kwargs), args[0])
        if (closure := kwargs.get("closure")) is not None:
            return self._step_with_closure(lambda closure: step(*args, **kwargs | {"closure": closure}), closure)
        return self._step_without_closure(lambda: step(*args, **kwargs))

    def _step_without_closure(self, call_step: Callable[[], Any]) -> Any:
        record, scaled = self._record, self.scaled
        self._finalize()
        skipped = record.skipped = scaled.decide() if scaled else False
        if skipped is True:
            return None

        def update() -> Any:
            on_device = scaled.skipping_on_device(skipped) if scaled and isinstance(skipped, Tensor) else nullcontext()
            with self._updating(), on_device:
                return call_step()

        return record.step.step(update)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """The context in which the optimizer uses final gradients to change the weights."""
        self._before_changing_weights()
        gradients = self._gradients() if self.scaled else {}
        with self._record.step.updating(), self.scaled.updating(gradients) if self.scaled else nullcontext():
            yield

    def _before_changing_weights(self) -> None:
        for grad_sync in dict.fromkeys(state.grad_sync for state in self._record.states):
            grad_sync.before_step()

    def _step_between_hooks(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch would run the user's step hooks where ZeRO hides gradients, and fp32 stand-ins take the update."""
        optimizer = self._record.optimizer
        pre_hooks, post_hooks = torch_private.step_hooks(optimizer)
        if not (args and callable(args[0])) and kwargs.get("closure") is None:
            self._finalize("a step's hooks")
            if self.scaled and self.scaled.decide() is True:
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

    def _prepare_step_inside_backward(self) -> None:
        """A hook steps a parameter as soon as it has its gradient, which no reduction has seen yet."""
        if self.scaled or self._engine.weights:
            factor = "fp16's loss scale" if self.scaled else "a `weight`"
            raise UsageError(
                f"{type(self._record.optimizer).__name__}.step() was called inside a backward pass, but {factor} can "
                "be taken out only once the pass has ended. Step after fabric.backward(), or use 'bf16-mixed' and "
                "divide the loss yourself."
            )
        for state in self._record.states:
            state.record_set_by_hand()

    # Closures

    def _step_with_closure(self, call_step: Callable[[Callable[..., Any]], Any], closure: Callable[..., Any]) -> Any:
        """The step alternates between the optimizer's code and the closure. `between` is open during the former."""
        engine, record, scaled, between = self._engine, self._record, self.scaled, ExitStack()
        self._before_own_code()
        versions, evaluations = self._weight_versions(), 0

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal evaluations
            between.close()
            evaluations += 1
            if scaled and evaluations > 1:
                raise scaled.cannot_skip(" evaluates its closure several times a step")
            if scaled and self._weight_versions() != versions:
                raise scaled.cannot_skip(" changes weights before its closure has given gradients")
            backwards = engine.backwards
            loss = closure(*args, **kwargs)
            if engine.backwards == backwards and isinstance(loss, Tensor) and loss.requires_grad:
                # The optimizer may run the backward pass itself, and needs the graph for that.
                loss = self._mean_loss(loss.detach(), None) + (loss - loss.detach())
                if not scaled:
                    return loss
                self._finalize()
            else:
                self._finalize()
                loss = self._mean_loss(loss, self._share_of_weights())
            if scaled and scaled.overflowed():
                raise _Overflow(loss)
            between.enter_context(self._updating())
            return loss

        def run() -> Any:
            with between:
                between.enter_context(record.step.clearing())
                return call_step(evaluate)

        try:
            return record.step.step(run)
        except _Overflow as overflow:
            record.skipped = True
            return overflow.loss

    def _share_of_weights(self) -> Tensor | None:
        for state in self._record.states:
            if state.weight_sum is not None and state.normalizer is not None:
                return state.weight_sum / state.normalizer
        return None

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
        """Call a method other than `step`, such as SAM's `first_step` or a schedule-free optimizer's `eval`."""
        record, scaled = self._record, self.scaled
        has_gradients = any(state.is_pending for state in record.states)
        self._before_own_code()
        versions = self._weight_versions()
        in_fp32 = scaled.updating(self._gradients()) if scaled and not has_gradients else nullcontext()
        with record.running(), record.step.clearing(), in_fp32:
            result = call()
        has_stepped = has_gradients and self._weight_versions() != versions
        if scaled and has_stepped:
            raise scaled.cannot_skip(
                f".{name}() changes weights while there are gradients", ", or call it after step()"
            )
        record.step.after_update_outside_step(name, has_stepped)
        return result

    def _before_own_code(self) -> None:
        """The optimizer's code may read gradients and change weights from its first line."""
        if any(state.phase is Phase.ACCUMULATING for state in self._record.states):
            self._finalize()
        self._before_changing_weights()

    def _weight_versions(self) -> list[int]:
        return [torch_private.version(parameter) for parameter in self._record.parameters]


@contextmanager
def _emptied(hooks: dict[int, Any]) -> Iterator[None]:
    kept = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(kept)
