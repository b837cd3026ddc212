"""The order of a step: a backward pass, and making its gradients final, which is weighted, reduced and unscaled.

`backward` shows that order. Gradients are final when a synchronising pass returns, so `before_use`, which comes before
a clip or a step, finds work only after a last pass under `no_backward_sync`, or for gradients that were assigned.

In one process with no loss scale and no weights there is nothing to do. The engine then stays on its fast path, where
`backward` and `step` are torch's own.

Whether a call communicates must be the same on all ranks, so it never depends on which models are still alive.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fabric._parallel.grad_sync import GradSync
from fabric._step.gradients.backward_pass import UNWEIGHTED, BackwardPass, Weighting
from fabric._step.gradients.grad_state import GradState, Phase
from fabric._step.gradients.hand_edits import HandEdits
from fabric._step.gradients.late_checks import LateChecks
from fabric._step.gradients.registry import ModuleRecord, OptimizerRecord, Registry
from fabric.errors import UsageError
from fabric.strategies import Strategy

if TYPE_CHECKING:
    from fabric._step.fp16.loss_scale import LossScale
    from fabric._step.fp16.overflows import Overflows
    from fabric._step.gradients.strays import Strays
    from fabric._step.weighted.weights import Weights


class GradientEngine:
    """Follows the gradients of one Fabric's modules and optimizers."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.registry, self.late_checks = strategy, Registry(strategy), LateChecks(strategy)
        self.backwards = self.optimizer_steps = 0
        """How many backward passes and steps there have been."""
        self.fast_path = not (strategy.precision.scales_loss or strategy.accelerator.ends_steps)
        self._comm, self._share = strategy.mesh.gradient_comm, strategy.comm.batch_share
        self._pass = BackwardPass(strategy, self.registry, self._before_bare_pass, self._after_bare_pass)
        self.hand_edits = HandEdits(strategy, self.registry)

        # These exist only in a job that multiplies its loss.
        self.weights: Weights | None = None
        self.overflows: Overflows | None = None
        self.loss_scale: LossScale | None = None
        self._strays: Strays | None = None
        if strategy.precision.scales_loss:
            from fabric._step.fp16 import overflows

            self.overflows = overflows.Overflows(strategy, self.registry, self.late_checks)
            self.loss_scale = self.overflows.loss_scale

    # A backward pass

    def backward(self, loss: Tensor, weight: Any, args: Any, kwargs: Any) -> None:
        """See `Fabric.backward`."""
        weight = None if weight is None else self.use_weights().for_pass(weight)
        self._check_before_pass(is_weighted=weight is not None)
        if self.overflows or self.weights:
            self._check_parameters(loss, is_weighted=weight is not None)
        self.backwards += 1
        states, grad_syncs = list(self.registry.states), list(self.registry.grad_syncs)
        for grad_sync in grad_syncs:
            grad_sync.before_backward(loss)

        with self._pass.of_fabric(creates_graph=bool(kwargs.get("create_graph"))):
            # 1. Choose the loss's factor. Nobody knows yet which gradients the pass adds to, so all are brought to it.
            if self.overflows:
                self.overflows.before_pass(states)
            weighting = self.weights.before_pass(weight, states, self._pass) if self.weights else UNWEIGHTED
            scale = self.loss_scale.value if self.loss_scale else None
            settled = {state: state.normalizer for state in states if state.phase is not Phase.ACCUMULATING}
            for state in states:
                state.rescale(scale, weighting.normalizer)

            # 2. Run torch's backward, during which DDP and FSDP reduce.
            with weighting.around(loss):
                self._run_backward(self._multiplied(loss, weighting, scale), args, kwargs, grad_syncs)

            # 3. Reduce what is left, and make the gradients final unless the pass is under `no_backward_sync`.
            counted = self._after_pass(weighting)

            # 4. Final gradients that the pass has missed, such as another model's, go back to their own factor.
            for state, normalizer in settled.items():
                if state not in counted:
                    state.undo_rescale(normalizer)

    def _check_before_pass(self, is_weighted: bool) -> None:
        if self._share.check_backward is not None:
            self._share.check_backward(is_weighted)
        self._follow_unknown_optimizers(self.registry.states)

    def _follow_unknown_optimizers(self, states: Iterable[GradState]) -> None:
        for state in states:
            if not state.was_stepped_by_unknown_optimizer():
                continue
            if state.is_unfinished:
                raise UsageError(
                    "An optimizer that was not set up has stepped on gradients from under no_backward_sync, which were "
                    "not final. Pass it to fabric.setup_optimizers(), or leave that context for the last micro-batch."
                )
            state.record_step()

    def _check_parameters(self, loss: Tensor, is_weighted: bool) -> None:
        """A loss's factor is taken out again only of gradients that are known here, so find any new parameters."""
        for record in filter(self.registry.has_changed, self.registry.optimizers):
            self.assign(record)
        if self._pass.has_lazy_parameters:
            self._pass.hook_parameters()
        if self.overflows or is_weighted:
            if self._strays is None:
                from fabric._step.gradients import strays

                self._strays = strays.Strays()
            self._strays.check(loss, "fp16's loss scale" if self.overflows else "a `weight`", self.registry.grad_syncs)

    def _multiplied(self, loss: Tensor, weighting: Weighting, scale: Tensor | None) -> Tensor:
        """The loss times the loss scale, and times its weight or else this rank's share of the batch."""
        weight, normalizer = weighting.weight, weighting.normalizer
        share = self._share.value if weight is None or normalizer is None else weight / normalizer
        for factor in (share, scale):
            if factor is not None:
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
                loss = loss * (factor.to(loss.device, loss.dtype) if isinstance(factor, Tensor) else factor)
        return loss

    def _run_backward(self, loss: Tensor, args: Any, kwargs: Any, grad_syncs: list[GradSync]) -> None:
        if len(args) == 4 or kwargs.get("inputs") is not None:
            from fabric._step.gradients.backward_inputs import with_live_inputs

            args, kwargs = with_live_inputs(args, kwargs, grad_syncs)
        try:
            loss.backward(*args, **kwargs)
        except RuntimeError as error:
            for grad_sync in grad_syncs:
                if explanation := grad_sync.explain(error):
                    raise UsageError(explanation) from error
            raise
        self._pass.reached.update(grad_sync for grad_sync in grad_syncs if grad_sync.was_reached())

    def _after_pass(self, weighting: Weighting) -> list[GradState]:
        """Record a pass, and make final what it has synchronised. Returns the states that it counts for."""
        is_reduced, synchronises = self._pass.finish_reducing(may_reduce=weighting.is_agreed)
        counted, synchronised = self._pass.counted_states(synchronises), []
        if self.weights:
            self.weights.require_one_kind(counted, weighting)
        for state in counted:
            grad_sync = state.grad_sync
            # Other ranks may have reached a parameter that is in no model, whatever this one has.
            reduced = not grad_sync.is_distributed if grad_sync.is_outside_models else is_reduced.get(grad_sync)
            state.record_backward(weighting.weight, weighting.normalizer, reduced)
            if is_reduced.get(grad_sync, synchronises and grad_sync.sync_enabled):
                synchronised.append(state)
        self._make_final(synchronised, "backward", weighting.is_mean_of)
        if self.overflows and synchronised:
            self.overflows.after_pass(synchronised)
        for state in counted:
            state.note_versions()
        if self.weights:
            self.weights.after_pass(counted)
        self.hand_edits.after_pass(counted)
        if self._pass.creates_graph and self._comm.size > 1:
            from fabric._step.gradients import second_order

            second_order.refuse_differentiation(p for s in counted if s.grad_sync.is_distributed for p in s.parameters)
        return counted

    def _make_final(self, states: Sequence[GradState], call: str, already_divided: GradState | None = None) -> None:
        """Divide by the ranks' sum of weights, reduce across ranks, unscale and check for overflow."""
        accumulating = [state for state in states if state.phase is Phase.ACCUMULATING and state is not already_divided]
        undivided = [state for state in accumulating if state.weight_sum is not None]
        unreduced = [state for state in states if not state.is_reduced]
        if undivided or unreduced:
            with self._comm.call(call):
                for state in undivided:
                    self.use_weights().divide(state)
                for state in unreduced:
                    state.grad_sync.reduce(state.parameters)
        if self.overflows and states:
            self.overflows.check(states, call)
        for state in states:
            state.phase, state.is_reduced = Phase.FINAL, True

    # A `loss.backward()` that the user has called directly. Autograd runs these from inside it.

    def _before_bare_pass(self) -> None:
        if self.overflows:
            raise UsageError(
                f"loss.backward() skips the loss scale that precision={self.strategy.precision.precision!r} needs. "
                "Call fabric.backward(loss)."
            )
        self._check_before_pass(is_weighted=False)
        if self.weights:
            self.weights.forget_cleared(list(self.registry.states))

    def _after_bare_pass(self) -> None:
        self.backwards += 1
        self._after_pass(UNWEIGHTED)

    # Between the passes

    def before_use(self, record: OptimizerRecord, call: str) -> None:
        """Make one optimizer's gradients final for a clip or a step, and take any scale out of them."""
        for state in record.states:
            if not state.is_pending:
                state.record_set_by_hand()
            elif state.is_unfinished and state.was_edited_too_early():
                raise UsageError(
                    "These gradients were changed by hand before they were final, since the last backward pass ran "
                    "under no_backward_sync. Leave that context for the last micro-batch, or call "
                    "fabric.clip_gradients(model, optimizer, max_norm=0) before the change."
                )
        self.hand_edits.make_ranks_agree(record, call)
        self._make_final([state for state in record.states if state.phase is Phase.ACCUMULATING], "optimizer.step")
        if self.overflows:
            self.overflows.before_use(record)

    def before_zero_grad(self, states: Sequence[GradState]) -> None:
        """Called by the `zero_grad` of a set-up optimizer or module."""
        self._follow_unknown_optimizers(states)
        if self.overflows:
            self.overflows.note_cleared(states)
        for state in states:
            state.reset()

    # Modules and optimizers

    def add_module(self, grad_sync: GradSync) -> ModuleRecord:
        """Follow a module that has been through the set-up pipeline."""
        self._pass.add_module(grad_sync)
        record = self.registry.add_module(grad_sync)
        record.before_zero_grad = self.before_zero_grad
        self.strategy.accelerator.follow_seed(self.strategy.root_device)
        self._after_setup()
        return record

    def assign(self, record: OptimizerRecord) -> None:
        """Follow an optimizer's parameters, at set-up and whenever they have changed."""
        self._follow_unknown_optimizers(self.registry.states)  # before a state is split
        self.registry.assign(record)
        self._after_setup()

    def use_weights(self) -> "Weights":
        """From now on, follow the sums of weights too."""
        if self.weights is None:
            from fabric._step.weighted import weights

            self.weights = weights.Weights(self.strategy, self.registry, self.late_checks)
            self._leave_fast_path()
        return self.weights

    def _after_setup(self) -> None:
        self._strays = None  # the loop may now have other losses
        if not self.fast_path or any(grad_sync.is_distributed for grad_sync in self.registry.grad_syncs):
            self._leave_fast_path()
        self._pass.share_hooks.renew()

    def _leave_fast_path(self) -> None:
        if self.fast_path:
            for record in filter(self.has_pending_gradients, self.registry.optimizers):
                for state in record.states:
                    state.restore(None, None, None, reduced=True, final=True)
            self.fast_path = False
        self._pass.hook_parameters()

    def has_pending_gradients(self, record: OptimizerRecord) -> bool:
        """Whether a backward pass may have reached an optimizer since its last step."""
        if not self.fast_path:
            return any(state.is_pending for state in record.states)
        return self.backwards > record.stepped_at if self.backwards else record.has_new_gradients()

    def is_accumulating(self) -> bool:
        """Whether a set-up optimizer has gradients that it has not stepped on."""
        return any(map(self.has_pending_gradients, self.registry.optimizers))

    def has_optimizer(self) -> bool:
        """Whether an optimizer has been set up."""
        return self.registry.optimizer_count > 0

    def has_model_in_training(self) -> bool:
        """Whether a set-up model that an optimizer trains is in training mode."""
        return any(state.grad_sync.module.training for record in self.registry.optimizers for state in record.states)
