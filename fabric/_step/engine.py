"""Following backward passes, and making gradients final: weight, reduce across ranks, unscale once.

In one process with no loss scale and no weights there is nothing to follow. The engine then stays on its fast path,
where `backward` and `step` are torch's own. Otherwise each parameter gets a hook, which tells the engine which modules
a pass has reached, and each `GradState` records what its gradients now hold. `finalize` settles that before they are
clipped or stepped.

Whether a call communicates must be the same on all ranks, so it never depends on which models are still alive.
"""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core import torch_private
from fabric._core.callsite import warn
from fabric._parallel.grad_sync import GradSync, unsupported_in_join
from fabric._step import second_order
from fabric._step.clip import NormChecks
from fabric._step.grad_state import GradState, Phase, gradient_marks
from fabric._step.registry import ModuleRecord, OptimizerRecord, Registry
from fabric._step.scale import LossScale
from fabric._step.unregistered import UnregisteredOptimizers
from fabric._step.zero_weight import zero_gradients_without_weight
from fabric.errors import ConfigError, UsageError
from fabric.strategies import Strategy

_MIXED_WEIGHTS = (
    "These gradients come from backward passes both with and without `weight`, which have no common mean. "
    "Give every fabric.backward() of a step a weight, or none."
)
_HOOKS = WeakIdKeyDictionary()
"""The handle of each parameter's hook. It has one at most, whichever Fabric has set it up last."""


class GradientEngine:
    """Follows the gradients of one Fabric's modules and optimizers."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.registry = strategy, Registry(strategy)
        self.loss_scale = LossScale(strategy.root_device) if strategy.precision.scales_loss else None
        self.norm_checks = NormChecks(strategy)
        self.unregistered = UnregisteredOptimizers(self.registry, self.finalize, self.loss_scale)
        self.fast_path = self.loss_scale is None and not strategy.accelerator.ends_steps
        self.uses_weights = False
        self.backwards = 0
        self.optimizer_steps = 0
        """How many backward passes there have been."""
        self._comm = strategy.mesh.gradient_comm
        self._hooked: weakref.WeakSet[GradSync] = weakref.WeakSet()
        self._needs_hooks = False
        self._always_communicates = self._reduces_in_backward = False
        self._recent: weakref.WeakSet[GradState] = weakref.WeakSet()
        """The states that a weighted pass has reached since a module was last set up. Only they count towards the next
        normalizer: an older one may belong to a dropped model, which only some ranks have collected yet."""

        # The pass under way.
        self._reached: set[GradSync] = set()
        self._in_fabric_backward = self._creates_graph = False
        self._call: AbstractContextManager[None] | None = None

    # Modules and optimizers

    def add_module(self, grad_sync: GradSync) -> ModuleRecord:
        """Follow a module that has been through the set-up pipeline."""
        for parameter in grad_sync.parameters:
            if parameter in _HOOKS:
                _HOOKS.pop(parameter).remove()
        # A model that has been dropped may or may not have been collected yet. From here on it has no say.
        self._recent.clear()
        for other in self.registry.grad_syncs:
            other.has_run_forward = False
        self._always_communicates |= grad_sync.backward_communicates
        self._reduces_in_backward |= grad_sync.is_distributed and not grad_sync.reduces_at_step
        record = self.registry.add_module(grad_sync)
        if grad_sync.is_distributed and self._comm.size > 1:
            self.unregistered.start()
        self.strategy.accelerator.follow_seed(self.strategy.root_device)
        self._install_hooks_if_needed()
        return record

    def assign(self, record: OptimizerRecord) -> None:
        """Follow an optimizer's parameters, at set-up and whenever they have changed."""
        self.registry.assign(record)
        self._install_hooks_if_needed()

    def use_weights(self) -> None:
        """From now on, follow the sums of weights too."""
        if not self.uses_weights:
            self.uses_weights = True
            self._install_hooks()

    def _install_hooks_if_needed(self) -> None:
        if not self.fast_path or any(grad_sync.is_distributed for grad_sync in self.registry.grad_syncs):
            self._install_hooks()

    def _install_hooks(self) -> None:
        """Leave the fast path, and hook the parameters that have no hook yet."""
        if self.fast_path:
            for record in filter(self.has_pending_gradients, self.registry.optimizers):
                for state in record.states:
                    state.restore(None, None, None, reduced=True)
            self.fast_path = False
        self._needs_hooks = False
        for grad_sync in self.registry.grad_syncs:
            if grad_sync in self._hooked:
                continue
            if any(map(nn.parameter.is_lazy, grad_sync.parameters)):  # it can have no hook before its first forward
                self._needs_hooks = True
                continue
            self._hooked.add(grad_sync)
            hook = _grad_ready_hook(weakref.ref(self), weakref.ref(grad_sync))
            unhooked = grad_sync.stand_in_for_hooks(hook)
            for parameter in grad_sync.parameters:
                if parameter not in unhooked:
                    _replace_hook(parameter, hook)

    def has_pending_gradients(self, record: OptimizerRecord) -> bool:
        """Whether a backward pass may have reached an optimizer since its last step."""
        if not self.fast_path:
            return any(state.is_pending for state in record.states)
        if self.backwards:
            return self.backwards > record.stepped_at
        return gradient_marks(record.parameters) not in ([], record.stepped_on)

    def has_optimizer(self) -> bool:
        """Whether an optimizer has been set up."""
        return self.registry.optimizer_count > 0

    def has_model_in_training(self) -> bool:
        """Whether a set-up model that an optimizer trains is in training mode."""
        return any(state.grad_sync.module.training for record in self.registry.optimizers for state in record.states)

    # Backward

    def backward(self, loss: Tensor, weight: Any, args: Any, kwargs: Any) -> None:
        """See `Fabric.backward`."""
        if (weight is not None or self.loss_scale) and not self.registry.optimizer_count:
            raise UsageError(
                "A weight, and fp16's loss scale, are taken out again by an optimizer's step, but no optimizer has "
                "been set up. Pass yours to fabric.setup() or fabric.setup_optimizers(), and use what that returns."
            )
        if weight is not None:
            if any(grad_sync.in_join for grad_sync in self.registry.grad_syncs):
                raise unsupported_in_join("backward(weight=...)")
            weight = self.as_weight(weight)
            self.use_weights()
        if (check := self._comm.batch_share.check_backward) is not None:
            check(weight is not None)
        self.backwards += 1
        share = self._comm.batch_share.value
        if share is not None and weight is None:
            loss = loss * share
        elif share == 0 and weight is not None:
            weight = torch.zeros_like(weight)
        changes_gradients = self.loss_scale is not None or self.uses_weights
        if changes_gradients:
            self._follow_changes()
        grad_syncs = list(self.registry.grad_syncs)
        for grad_sync in grad_syncs:
            grad_sync.before_backward(loss)
        may_reduce = weight is None or self._weighted_pass_may_reduce(grad_syncs)
        self._reached.clear()
        self._in_fabric_backward = self.unregistered.in_fabric_backward = True
        self._creates_graph = bool(kwargs.get("create_graph"))  # FSDP calls the parameters' hooks without gradients
        try:
            if self._always_communicates:
                self._begin_call()
            normalizer = self._prepare_gradients(weight, may_reduce) if changes_gradients else None
            if self.loss_scale or weight is not None:
                with (
                    self.unregistered.scaled_pass(loss, is_followed=_HOOKS.__contains__),
                    zero_gradients_without_weight(loss, weight),
                ):
                    _run_backward(self._scaled(loss, weight, normalizer), args, kwargs, grad_syncs)
            else:
                _run_backward(loss, args, kwargs, grad_syncs)
            self._reached.update(grad_sync for grad_sync in grad_syncs if grad_sync.was_reached())
            counted = self._after_backward(weight, normalizer, may_reduce)
            if any(state.mixes_weights for state in counted):
                raise UsageError(_MIXED_WEIGHTS)
            if weight is not None:  # the next pass would rescale gradients that are on their way
                for grad_sync in self._reached:
                    grad_sync.require_finished()
        except BaseException as error:
            self._end_pass(error)
            raise
        self._end_pass(None)

    def as_weight(self, weight: Any) -> Tensor:
        """A checked weight, on the device."""
        device = self.strategy.root_device
        dtype = torch.float64 if self.strategy.accelerator.supports_float64 else torch.float32
        if isinstance(weight, Tensor) and weight.numel() == 1:
            if not weight.is_cpu:
                return weight.detach().reshape(()).to(device, dtype)
            weight = weight.item()
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"weight={weight!r} is not valid. Give the number of items that the loss is a mean of.")
        return torch.full((), float(weight), device=device, dtype=dtype)

    def note_weighted(self, states: Sequence[GradState]) -> None:
        """Have the next weighted pass go on from the normalizers of these states."""
        self._recent.update(states)

    def _follow_changes(self) -> None:
        """Find parameters that have appeared since the last pass, before they get scaled or weighted gradients."""
        for record in filter(self.registry.has_changed, self.registry.optimizers):
            self.assign(record)
        if self._needs_hooks:
            self._install_hooks()

    def _weighted_pass_may_reduce(self, grad_syncs: list[GradSync]) -> bool:
        """Whether this pass may reduce gradients. If so, the ranks must first agree on one normalizer."""
        if self._always_communicates or not self._reduces_in_backward:
            return self._always_communicates
        if all(grad_sync.sync_enabled for grad_sync in grad_syncs):
            return True
        return any(grad_sync.has_run_forward and grad_sync.will_reduce() for grad_sync in grad_syncs)

    def _prepare_gradients(self, weight: Tensor | None, may_reduce: bool) -> Tensor | None:
        """Bring the gradients that exist to the scale and normalizer of the coming pass. Returns that normalizer.

        The loss is multiplied by one factor, before it is known which states it reaches. So all share one normalizer:
        the largest sum of weights that any would have after this pass, which keeps each a mean or less. Any value would
        give the same step, since `finalize` divides each state by its own sum.
        """
        states: list[GradState] = list(self.registry.states)
        for state in states:
            state.follow_edits_through_data()
        if self.uses_weights:
            _forget_cleared_gradients({s: s.grads_retained(self._on_any_rank) for s in states}, weight is not None)
        normalizer = weight
        if weight is not None:
            for state in states:
                if state in self._recent and state.is_pending and state.normalizer is not None:
                    normalizer = torch.maximum(normalizer, weight + state.normalizer)  # type: ignore[arg-type]
        if normalizer is not None and may_reduce:
            self._begin_call()
            normalizer = self.average(normalizer)
        for state in states:
            state.rescale(self.loss_scale.value if self.loss_scale else None, normalizer)
        return normalizer

    def _scaled(self, loss: Tensor, weight: Tensor | None, normalizer: Tensor | None) -> Tensor:
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        factor: Any = self.loss_scale.value if self.loss_scale else 1.0
        if weight is not None and normalizer is not None:
            factor = torch.where(normalizer > 0, weight / normalizer * factor, 0)
        return loss * factor.to(loss.device, loss.dtype)

    def average(self, value: Tensor) -> Tensor:
        """The mean of a value over the ranks that average their gradients."""
        value = value.clone()
        self._comm.average_(value)
        return value

    def _on_any_rank(self, flags: list[Tensor | None]) -> Tensor:
        device = self.strategy.root_device
        values = [torch.zeros((), device=device) if flag is None else flag.to(device).float() for flag in flags]
        return self.average(torch.stack(values)) > 0

    def on_grad_ready(self, grad_sync: GradSync) -> None:
        """Called by autograd for each gradient of a module."""
        if grad_sync in self._reached:
            return
        if not self._in_fabric_backward:
            if self.loss_scale:
                raise UsageError(
                    f"loss.backward() skips the loss scale that precision={self.strategy.precision.precision!r} needs. "
                    "Call fabric.backward(loss)."
                )
            if not self._reached:  # queued twice over, so as to come after the callbacks that DDP and FSDP queue
                queue = torch_private.queue_after_backward
                queue(lambda: queue(self._after_bare_backward))
        self._reached.add(grad_sync)
        self._creates_graph |= torch.is_grad_enabled()
        grad_sync.on_first_gradient(creates_graph=torch.is_grad_enabled())
        if grad_sync.will_reduce():
            self._begin_call()
            if self._comm.size > 1 and self._comm.timeline.is_recording():
                # Queued now, so as to come before DDP's wait for its buckets.
                torch_private.queue_after_backward(self._begin_waiting)

    def _begin_waiting(self) -> None:
        """All gradients are computed, so the rest of the pass is their reduction."""
        if self._call is not None and not torch_private.is_inside_autograd_node():
            self._comm.begin_waiting()

    def _begin_call(self) -> None:
        """A pass counts as one synchronising call, from the moment that it is known to communicate."""
        if self._call is None:
            self._call = self._comm.call("backward")

    def _end_pass(self, error: BaseException | None) -> None:
        call, self._call = self._call, None
        self._reached.clear()
        self._in_fabric_backward = self.unregistered.in_fabric_backward = self._creates_graph = False
        self._comm.timeline.end()
        if call is not None:
            call.__exit__(None, error, None)

    def _after_bare_backward(self) -> None:
        """The end of a `loss.backward()` that the user has called directly."""
        self.backwards += 1
        try:
            if (check := self._comm.batch_share.check_backward) is not None:
                check(False)
            # Reentrant checkpointing runs passes inside the pass. DDP is then not done, and the outer one finishes it.
            self._after_backward(None, None, may_reduce=True, is_inner=torch_private.is_inside_autograd_node())
        finally:
            self._end_pass(None)

    def _after_backward(
        self, weight: Tensor | None, normalizer: Tensor | None, may_reduce: bool, is_inner: bool = False
    ) -> list[GradState]:
        """Reduce, and record the pass. Returns the states that it counts for."""
        reached = [grad_sync for grad_sync in self.registry.grad_syncs if grad_sync in self._reached]
        is_reduced = {grad_sync: not is_inner and grad_sync.after_backward(may_reduce) for grad_sync in reached}
        states: list[GradState] = list(self.registry.states)
        # The pass counts for all parameters of an optimizer, also those that it has missed: they had a zero gradient.
        optimizers = {state.optimizer_number for state in states if state.grad_sync in is_reduced} - {None}
        counted = [state for state in states if state.grad_sync in is_reduced or state.optimizer_number in optimizers]
        # All ranks have reduced the same modules, so they agree on these, whichever of them their own loss has used.
        companions = {other for state in counted if is_reduced.get(state.grad_sync) for other in state.companions}
        for state in counted:
            if state in companions and state.grad_sync.reduces_at_step:  # before torch's own clipping may read them
                state.grad_sync.reduce(state.parameters)
                state.record_backward(weight, normalizer, is_reduced=True)
            elif state.grad_sync.reduces_at_step:  # other ranks may have reached it
                state.record_backward(weight, normalizer, is_reduced=False)
            else:
                state.record_backward(weight, normalizer, is_reduced.get(state.grad_sync))
            if self._creates_graph and state.grad_sync.is_distributed and self._comm.size > 1:
                second_order.refuse_differentiation(state.parameters)
            if self.uses_weights or self.loss_scale or state.gave_local_gradients or not state.is_reduced:
                state.observe(nonzero=self.uses_weights)
        if weight is not None:
            self.note_weighted(counted)
        return counted

    # Making gradients final

    def finalize(self, states: Sequence[GradState], optimizer_number: int | None) -> None:
        """Make `.grad` the gradient of the whole batch, in the states where it is not yet."""
        for state in states:
            state.follow_edits_through_data()
            if state.are_set_by_hand(optimizer_number):
                state.record_set_by_hand()
            elif state.mixes_weights:
                raise UsageError(_MIXED_WEIGHTS)
            elif state.phase is Phase.ACCUMULATING:
                self._check_edits(state)
        unfinished = [state for state in states if state.needs_finalizing]
        if any(state.weight_sum is not None or not state.is_reduced for state in unfinished):
            with self._comm.call("optimizer.step"):
                for state in unfinished:
                    state.divide_by_weight_sum(self.average)
                    if not state.is_reduced:
                        state.grad_sync.reduce(state.parameters)
        overflowed = self._unscale(unfinished, optimizer_number) if unfinished else None
        for state in unfinished:
            state.record_final(overflowed)

    def _check_edits(self, state: GradState) -> None:
        """Deal with what the user has done to gradients that are not final yet."""
        is_local = not state.is_reduced and self._comm.size > 1 and not state.grad_sync.backward_communicates
        is_observed = state.scale is not None or state.gave_local_gradients or is_local
        if not (is_observed and state.was_edited() and state.has_gradients()):
            return
        if state.scale is not None:
            _warn_of_edit("while they held fp16's loss scale", "unscales")
        elif is_local and not state.gave_local_gradients:
            _warn_of_edit("before they were averaged over the ranks", "averages")
        if state.gave_local_gradients:
            state.is_reduced = False

    def _unscale(self, states: list[GradState], optimizer_number: int | None) -> Tensor | None:
        """Returns whether any rank's gradients have overflowed, or None if there is no loss scale."""
        if self.loss_scale is None:
            return None
        comm = self.strategy.comm
        overflowed = torch.stack([state.unscale(comm.device) for state in states]).any()
        if comm.size > 1:
            with comm.call("optimizer.step"):
                comm.all_reduce_(overflowed, "max")
        if optimizer_number is None:
            self.loss_scale.record_overflow(overflowed)
        elif not all(state.scaler_updated for state in states):
            self.loss_scale.record(optimizer_number, overflowed, self.registry.optimizer_count)
        return overflowed


def _grad_ready_hook(
    engine: "weakref.ref[GradientEngine]", grad_sync: "weakref.ref[GradSync]"
) -> Callable[[Tensor], None]:
    def hook(parameter: Tensor) -> None:
        if (live_grad_sync := grad_sync()) is not None and (live_engine := engine()) is not None:
            live_engine.on_grad_ready(live_grad_sync)

    return hook


def _replace_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    if parameter in _HOOKS:
        _HOOKS[parameter].remove()
    is_trained = parameter.requires_grad  # a frozen one may be unfrozen later
    _HOOKS[parameter] = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trained)


def carry_over_hooks(old: Tensor, new: Tensor) -> None:
    """Give the parameter that set-up has put in another's place the gradient hooks that the user gave that one."""
    if old in _HOOKS:
        _HOOKS.pop(old).remove()
    if new.requires_grad:
        for hook in torch_private.gradient_hooks(old):
            new.register_hook(hook)
        for hook in torch_private.post_accumulate_hooks(old):
            new.register_post_accumulate_grad_hook(hook)


def _run_backward(loss: Tensor, args: Any, kwargs: Any, grad_syncs: list[GradSync]) -> None:
    if len(args) == 4:
        args, kwargs = args[:3], kwargs | {"inputs": args[3]}
    if kwargs.get("inputs") is not None:
        inputs = _as_list(kwargs["inputs"])
        for grad_sync in grad_syncs:
            inputs = grad_sync.backward_inputs(inputs)
        kwargs = kwargs | {"inputs": inputs}
    try:
        loss.backward(*args, **kwargs)
    except RuntimeError as error:
        for grad_sync in grad_syncs:
            if explanation := grad_sync.explain(error):
                raise UsageError(explanation) from error
        raise


def _as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, Tensor | torch.autograd.graph.GradientEdge):
        return [inputs]
    return list(inputs.values() if isinstance(inputs, Mapping) else inputs)


def _forget_cleared_gradients(retained: dict[GradState, Tensor | None], next_is_weighted: bool) -> None:
    """Drop the sums of weights of the gradients that the user has cleared since the last pass.

    A state that the passes have missed has a sum of weights too, but no gradient that could show whether it was
    cleared. It goes by the other states of its optimizer.
    """
    by_optimizer = {s.optimizer_number: flag for s, flag in retained.items() if flag is not None and s.is_pending}
    for state, flag in retained.items():
        if flag is None and state.optimizer_number is not None and state.had_no_gradients():
            flag = by_optimizer.get(state.optimizer_number)
        state.forget_if_cleared(flag, next_is_weighted)


def _warn_of_edit(when: str, remedy: str) -> None:
    warn(
        f"These gradients were changed by hand {when}. That is right for a mask or a factor, but not for clipping, "
        f"noise or new values. Call fabric.clip_gradients(model, optimizer, max_norm=0) first, which {remedy} them."
    )
