"""Finding overflows, and keeping the loss scale informed of them. The gradient engine calls this around each pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabric._step.fp16.loss_scale import LossScale
from fabric._step.fp16.scaled_state import ScaledState
from fabric._step.gradients.late_checks import LateChecks
from fabric._step.gradients.registry import OptimizerRecord, Registry
from fabric.errors import UsageError
from fabric.strategies import Strategy

States = Sequence[Any]
"""They are `ScaledState`s, which the engine knows by their base class."""


class Overflows:
    """Those of one Fabric."""

    def __init__(self, strategy: Strategy, registry: Registry, late_checks: LateChecks) -> None:
        self._comm, self._registry, self._late_checks = strategy.comm, registry, late_checks
        registry.state_class = ScaledState
        self.loss_scale = LossScale(strategy.root_device)
        self._unreported: Tensor | None = None
        """Whether the last synchronising pass has overflowed, until the loss scale hears of a clip or a step."""
        self._drops_unowned = False
        """Whether gradients that no set-up optimizer holds have overflowed since then."""

    def before_pass(self, states: States) -> None:
        """Called before the gradients are rescaled for a pass."""
        if not self._registry.optimizer_count:
            raise UsageError(
                "After an overflow in fp16 the optimizer's step must be skipped, but no optimizer has been set up. "
                "Pass yours to fabric.setup() or fabric.setup_optimizers(), and use what that returns."
            )
        self.note_cleared([state for state in states if state.overflowed is not None and not state.has_gradients()])
        self._follow_edits(states)

    def check(self, states: States, call: str) -> None:
        """Unscale gradients that are being made final, and look for an overflow. One on any rank counts on all."""
        flags = torch.stack([state.check_overflow(self._comm.device) for state in states])
        if self._comm.size > 1:
            with self._comm.call(call):
                self._comm.all_reduce_(flags, "max")
        for state, overflowed in zip(states, flags.unbind(), strict=True):
            state.overflowed = overflowed

    def after_pass(self, states: States) -> None:
        """Called with the states that a pass has synchronised."""
        self._unreported = any_overflow(states)
        # fabric cannot skip the step of an optimizer that was not set up, but that one skips a gradient of None.
        if not (unowned := [state for state in states if state.optimizer_number is None]):
            return
        if overflowed := any_overflow(unowned):  # this waits for the device
            self.loss_scale.record_overflow(overflowed)
            self._drops_unowned = True
        if self._drops_unowned:
            for parameter in (parameter for state in unowned for parameter in state.parameters):
                parameter.grad = None

    def before_use(self, record: OptimizerRecord) -> None:
        """Called before a clip or a step, once the optimizer's gradients are final."""
        states: States = record.states
        self._follow_edits(states)
        if unchecked := [state for state in states if state.overflowed is None]:  # as after a load
            self.check(unchecked, "optimizer.step")
        for state in states:
            if state.scale is not None:
                state.unscale(self._comm.device)
        if not all(state.was_reported for state in states):
            self.loss_scale.record(record.number, any_overflow(states), self._registry.optimizer_count)
            self._unreported, self._drops_unowned = None, False
        for state in states:
            state.was_reported = True

    def after_clip(self, states: States, norm: Tensor) -> None:
        """A norm that has overflowed skips the step too."""
        for state in states:
            state.overflowed = state.overflowed | ~norm.isfinite()
            state.show_copies()

    def note_cleared(self, states: States) -> None:
        """A loop that sees an overflow may clear its gradients and take no step. The scale must still come down."""
        is_discarded = any(not state.was_reported and state.optimizer_number is not None for state in states)
        if self._unreported is not None and is_discarded:
            self.loss_scale.record_discarded(self._unreported)
            self._unreported, self._drops_unowned = None, False

    def _follow_edits(self, states: States) -> None:
        for state in states:
            state.follow_edits()
            if (was_changed := state.changed_while_scaled(self._comm.device)) is not None:
                self._late_checks.add(was_changed, _require_unchanged)


def any_overflow(states: States) -> Tensor:
    """Whether any of these final states has overflowed."""
    return torch.stack([state.overflowed for state in states]).any()


def _require_unchanged(was_changed: Tensor) -> None:
    if was_changed:
        raise UsageError(
            "fp16 gradients were changed by hand, but fp16 is too narrow for their true values, so they still held the "
            "loss scale. Clip with fabric.clip_gradients, use precision='16-mixed', or call "
            "fabric.clip_gradients(model, optimizer, max_norm=0) before the change."
        )
