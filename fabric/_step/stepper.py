"""Clipping and stepping: the calls of one set-up optimizer that need final gradients.

Gradients are final before any of the optimizer's code runs. `optimizer_calls/` keeps that rule for closures, hooks and
methods other than `step`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabric._step import clip
from fabric._step.engine import GradientEngine
from fabric._step.gradients.registry import OptimizerRecord
from fabric.errors import UsageError

if TYPE_CHECKING:
    from fabric._step.fp16.stepping import ScaledStep


class Stepper:
    """Takes the steps of one optimizer, off the engine's fast path."""

    def __init__(self, engine: GradientEngine, record: OptimizerRecord) -> None:
        self.engine, self.record = engine, record
        self.scaled: ScaledStep | None = None
        if engine.overflows:
            from fabric._step.fp16 import stepping

            self.scaled = stepping.ScaledStep(record)

    def make_final(self, call: str = "optimizer.step") -> None:
        """Make the optimizer's gradients final."""
        engine, record = self.engine, self.record
        if engine.registry.has_changed(record):
            engine.assign(record)
        if record.step.needs_all_ranks and any(state.grad_sync.in_join for state in record.states):
            from fabric._step.ddp_stand_in import unsupported_in_join

            raise unsupported_in_join(f"strategy={engine.strategy.name!r}, whose optimizer step needs all ranks")
        if not engine.fast_path:
            engine.before_use(record, call)

    def _gradients(self) -> dict[int, Tensor]:
        """The optimizer's gradients in its own order, by the ids of their parameters, which are quick to hash."""
        parameters = self.record.parameters
        if self.scaled:  # which may have fp32 copies
            found = {id(p): grad for state in self.record.states for p, grad in state.gradients().items()}
            return {key: found[key] for key in map(id, parameters) if key in found}
        return {id(parameter): grad for parameter in parameters if (grad := parameter.grad) is not None}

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
        steppers = sorted(steppers, key=lambda stepper: stepper.record.number)
        engine = steppers[0].engine
        comm = engine.strategy.comm
        if any(stepper.engine is not engine for stepper in steppers):
            raise UsageError("These optimizers were set up by different Fabrics. Set all of them up with the same one.")
        by_parameter: dict[int, Tensor] = {}  # so that a parameter of two optimizers counts, and is clipped, once
        for stepper in steppers:
            stepper.make_final("clip_gradients")
        for stepper in steppers:
            by_parameter |= stepper._gradients()
        gradients = list(by_parameter.values())
        with torch.no_grad():
            norm = clip.total_norm(gradients, order, comm)
            if must_be_finite:
                comm.flush_graph()
                clip.require_finite(norm)
            elif must_be_finite is None and not engine.overflows:
                engine.late_checks.add(norm, clip.require_finite)
            clip.clip_(gradients, norm, max_norm, max_value)
        states = [state for stepper in steppers for state in stepper.record.states]
        if engine.overflows:
            engine.overflows.after_clip(states, norm)
        engine.hand_edits.note_gradients(states)
        return norm

    def step(self, call_step: Callable[[], Any]) -> Any:
        """Take a step that has no closure. `call_step` calls the optimizer's own `step`."""
        record, scaled = self.record, self.scaled
        self.make_final()
        skipped = record.skipped = scaled.decide() if scaled else False
        if skipped is True:
            return None

        def update() -> Any:
            on_device = scaled.skipping_on_device(skipped) if scaled and isinstance(skipped, Tensor) else nullcontext()
            with self.updating(), on_device:
                return call_step()

        return record.step.step(update)

    def after_step(self) -> None:
        """Record a step, which may have been skipped."""
        for state in self.record.states:
            state.record_step()
        self.record.stepped_at = self.engine.backwards
        self.record.steps += 1
        self.engine.strategy.accelerator.end_step()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The context in which the optimizer uses final gradients to change the weights."""
        self.before_changing_weights()
        step, in_fp32 = self.record.step, self.scaled.updating() if self.scaled else nullcontext()
        with step.updating(), in_fp32, step.with_local_tensors():
            yield

    def before_changing_weights(self) -> None:
        """Tell the modules that their parameters are about to change. FSDP then drops any gathered copies."""
        for grad_sync in dict.fromkeys(state.grad_sync for state in self.record.states):
            grad_sync.before_step()


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `optimizer.step` include a closure."""
    return bool(args and callable(args[0])) or kwargs.get("closure") is not None
