"""Making gradients final: divide by the sum of weights, reduce across ranks, unscale and check for overflow.

That happens at the end of a synchronising backward pass. A clip or a step then finds nothing left to do, except after a
last pass under `no_backward_sync`, for gradients that were assigned by hand, and for fp16 ones, which keep their scale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fabric._step.clip import LateChecks
from fabric._step.grad_state import GradState, Phase
from fabric._step.registry import Registry
from fabric._step.scale import LossScale
from fabric._step.weights import Weights, require_one_kind
from fabric.errors import UsageError
from fabric.strategies import Strategy

_FINALIZE_FIRST = "call fabric.clip_gradients(model, optimizer, max_norm=0) before the change"


class Finalizer:
    """Makes the gradients of one Fabric final, and keeps its loss scale informed."""

    def __init__(self, strategy: Strategy, registry: Registry, weights: Weights) -> None:
        self._registry, self._weights = registry, weights
        self._comm, self._gradient_comm = strategy.comm, strategy.mesh.gradient_comm
        self.loss_scale = LossScale(strategy.root_device) if strategy.precision.scales_loss else None
        self.late_checks = LateChecks(strategy)
        self._unreported: Tensor | None = None
        """Whether the last synchronising pass has overflowed, until the loss scale hears of a clip or a step."""
        self._drops_unowned = False
        """Whether gradients that no set-up optimizer holds have overflowed since then."""

    # Around a backward pass

    def refuse_early_steps(self) -> None:
        """Called before each pass. Only a set-up optimizer can have its gradients made final at its step."""
        if any(state.was_stepped_too_early() and self._would_change(state) for state in self._registry.states):
            raise UsageError(
                "An optimizer that was not set up has stepped on gradients from under no_backward_sync, which were not "
                "final. Pass it to fabric.setup_optimizers(), or leave that context for the last micro-batch."
            )

    def before_pass(self, states: Sequence[GradState]) -> None:
        """Called before the gradients are rescaled for a pass."""
        if self.loss_scale is None:
            return
        self.note_cleared([state for state in states if state.overflowed is not None and not state.has_gradients()])
        for state in states:
            state.follow_edits_through_data()
            self._refuse_change_while_scaled(state)

    def after_pass(self, states: Sequence[GradState], exact: GradState | None) -> None:
        """Called with the states that a pass has synchronised. `exact` has been divided by its own weights already."""
        if not states:
            return
        self._make_final(states, "backward", exact)
        if self.loss_scale is not None:
            self._unreported = _any(states)
            self._drop_unowned_overflows(states, self.loss_scale)

    def after_missed_pass(self, state: GradState, normalizer: Tensor | None) -> None:
        """Bring final gradients back from the factor of a pass that has turned out not to reach them."""
        keeps_scale = state.keeps_scale and state.optimizer_number is not None and state.phase is not Phase.CLEAN
        state.rescale(state.scale if keeps_scale else None, normalizer)
        if keeps_scale and state.phase is Phase.FINAL:
            state.check_overflow(self._comm.device)  # for the norms that it notes

    def _drop_unowned_overflows(self, states: Sequence[GradState], loss_scale: LossScale) -> None:
        """fabric cannot skip the step of an optimizer that was not set up, but that one skips a gradient of None."""
        if not (unowned := [state for state in states if state.optimizer_number is None]):
            return
        if overflowed := _any(unowned):  # this waits for the device
            loss_scale.record_overflow(overflowed)
            self._drops_unowned = True
        if self._drops_unowned:
            for parameter in (parameter for state in unowned for parameter in state.parameters):
                parameter.grad = None

    def note_cleared(self, states: Sequence[GradState]) -> None:
        """A loop that sees an overflow may clear its gradients and take no step. The scale must still come down."""
        is_discarded = any(not state.scaler_updated and state.optimizer_number is not None for state in states)
        if self.loss_scale is not None and self._unreported is not None and is_discarded:
            self.loss_scale.record_discarded(self._unreported)
            self._unreported, self._drops_unowned = None, False

    # Before a clip or a step

    def before_use(self, states: Sequence[GradState], optimizer_number: int) -> None:
        """Make one optimizer's gradients final, and take any scale out of them."""
        for state in states:
            state.follow_edits_through_data()
            if state.are_set_by_hand(optimizer_number):
                state.record_set_by_hand()
            else:
                self._check_edits(state)
        require_one_kind(states)
        if unfinished := [state for state in states if self._is_unfinished(state)]:
            self._make_final(unfinished, "optimizer.step", None)
        if self.loss_scale is None:
            return
        for state in states:
            if state.scale is not None:
                state.unscale(self._comm.device)
        if not all(state.scaler_updated for state in states):
            self.loss_scale.record(optimizer_number, _any(states), self._registry.optimizer_count)
            self._unreported, self._drops_unowned = None, False
        for state in states:
            state.scaler_updated = True

    def _is_unfinished(self, state: GradState) -> bool:
        if state.phase is Phase.ACCUMULATING or not state.is_reduced:
            return True
        return self.loss_scale is not None and state.overflowed is None  # as after a load

    def _would_change(self, state: GradState) -> bool:
        """Whether gradients from under `no_backward_sync` differ from the final ones."""
        is_local = not state.is_reduced and self._gradient_comm.size > 1 and not state.grad_sync.backward_communicates
        return is_local or state.scale is not None or state.normalizer is not None

    def _check_edits(self, state: GradState) -> None:
        """Deal with what the user has done to the gradients since the last pass."""
        self._refuse_change_while_scaled(state)
        if state.gave_local_gradients and state.scale is None:
            state.is_reduced &= not state.was_edited()
            return
        is_early = state.phase is Phase.ACCUMULATING and self._would_change(state)
        if is_early and state.has_gradients() and state.was_edited():
            raise UsageError(
                "These gradients were changed by hand before they were final, since the last backward pass ran under "
                f"no_backward_sync. Leave that context for the last micro-batch, or {_FINALIZE_FIRST}."
            )

    def _refuse_change_while_scaled(self, state: GradState) -> None:
        if (was_changed := state.changed_while_scaled(self._comm.device)) is not None:
            self.late_checks.add(was_changed, _require_unchanged)

    # Either

    def _make_final(self, states: Sequence[GradState], call: str, exact: GradState | None) -> None:
        undivided = [state for state in states if state.phase is Phase.ACCUMULATING and state is not exact]
        weight_sums = {state: state.weight_sum for state in undivided if state.weight_sum is not None}
        unreduced = [state for state in states if not state.is_reduced]
        if weight_sums or unreduced:
            with self._gradient_comm.call(call):
                for state, weight_sum in weight_sums.items():
                    state.rescale(state.scale, self._weights.common_normalizer(weight_sum))
                for state in unreduced:
                    state.grad_sync.reduce(state.parameters)
        if self.loss_scale is not None:
            self._check_overflow(states, call)
        for state in states:
            state.record_final()

    def _check_overflow(self, states: Sequence[GradState], call: str) -> None:
        """An overflow on one rank counts on all."""
        comm = self._comm
        flags = torch.stack([state.check_overflow(comm.device) for state in states])
        if comm.size > 1:
            with comm.call(call):
                comm.all_reduce_(flags, "max")
        for state, overflowed in zip(states, flags.unbind(), strict=True):
            state.overflowed = overflowed


def _any(states: Sequence[GradState]) -> Tensor:
    """Whether any of these states has overflowed."""
    return torch.stack([state.overflowed for state in states if state.overflowed is not None]).any()


def _require_unchanged(was_changed: Tensor) -> None:
    if was_changed:
        raise UsageError(
            "fp16 gradients were changed by hand, but fp16 is too narrow for their true values, so they still held the "
            f"loss scale. Clip with fabric.clip_gradients, use precision='16-mixed', or {_FINALIZE_FIRST}."
        )
