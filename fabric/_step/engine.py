"""Backward passes. When a synchronising one returns, `.grad` is final: weighted, reduced across ranks and unscaled.

In one process with no loss scale and no weights there is nothing to do. The engine then stays on its fast path, where
`backward` and `step` are torch's own. Otherwise each parameter gets a hook, which tells the engine which modules a pass
has reached, and each `GradState` records what its gradients now hold. A pass under `no_backward_sync` leaves them as
they are, for a later pass, a clip or the step to make final.

Whether a call communicates must be the same on all ranks, so it never depends on which models are still alive.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core import torch_private
from fabric._parallel.grad_sync import GradSync, unsupported_in_join
from fabric._step import parameter_hooks, second_order
from fabric._step.final import Finalizer
from fabric._step.grad_state import GradState, Phase, gradient_marks
from fabric._step.gradient_noise import GradientNoise
from fabric._step.registry import ModuleRecord, OptimizerRecord, Registry
from fabric._step.share_hooks import ShareHooks
from fabric._step.strays import Strays
from fabric._step.weights import Weights, require_one_kind
from fabric._step.zero_weight import zero_gradients_without_weight
from fabric.errors import UsageError
from fabric.strategies import Strategy


class GradientEngine:
    """Follows the gradients of one Fabric's modules and optimizers."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.registry = strategy, Registry(strategy)
        self.weights = Weights(strategy)
        self.finalizer = Finalizer(strategy, self.registry, self.weights)
        self.loss_scale, self.late_checks = self.finalizer.loss_scale, self.finalizer.late_checks
        self.noise = GradientNoise(strategy)
        self.fast_path = self.loss_scale is None and not strategy.accelerator.ends_steps
        self.uses_weights = False
        self.backwards = 0
        """How many backward passes there have been."""
        self.optimizer_steps = 0
        self._comm, self._share = strategy.mesh.gradient_comm, strategy.comm.batch_share
        self._share_hooks, self._strays = ShareHooks(self._share), Strays()
        self._share.listen(self._follow_share)
        self._hooked: weakref.WeakSet[GradSync] = weakref.WeakSet()
        self._needs_hooks = self._has_seen_bare_backward = False
        self._always_communicates = self._is_distributed = False

        # The pass under way.
        self._reached: set[GradSync] = set()
        self._in_fabric_backward = self._creates_graph = False
        self._call: AbstractContextManager[None] | None = None

    # Modules and optimizers

    def add_module(self, grad_sync: GradSync) -> ModuleRecord:
        """Follow a module that has been through the set-up pipeline."""
        for parameter in grad_sync.parameters:
            parameter_hooks.remove_hook(parameter)
        # A model that has been dropped may or may not have been collected yet. From here on it has no say.
        for other in self.registry.grad_syncs:
            other.has_run_forward = False
        self._always_communicates |= grad_sync.backward_communicates
        self._is_distributed |= grad_sync.is_distributed
        record = self.registry.add_module(grad_sync)
        self.strategy.accelerator.follow_seed(self.strategy.root_device)
        self._after_setup()
        return record

    def assign(self, record: OptimizerRecord) -> None:
        """Follow an optimizer's parameters, at set-up and whenever they have changed."""
        self.registry.assign(record)
        self._after_setup()

    def use_weights(self) -> None:
        """From now on, follow the sums of weights too."""
        if not self.uses_weights:
            self.uses_weights = True
            self._install_hooks()

    def _after_setup(self) -> None:
        self._strays.search_again()
        if not self.fast_path or any(grad_sync.is_distributed for grad_sync in self.registry.grad_syncs):
            self._install_hooks()
        self._share_hooks.remove()
        self._follow_share()

    def _install_hooks(self) -> None:
        """Leave the fast path, and hook the parameters that have no hook yet."""
        if self.fast_path:
            for record in filter(self.has_pending_gradients, self.registry.optimizers):
                for state in record.states:
                    state.restore(None, None, None, reduced=True, final=True)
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
                    parameter_hooks.set_hook(parameter, hook)

    def _follow_share(self) -> None:
        """A loop that has only ever called `fabric.backward` needs no hooks for an unequal batch."""
        if self._share.value is None:
            self._share_hooks.remove()
        elif self._has_seen_bare_backward or not self.backwards:
            self._share_hooks.add(p for grad_sync in self.registry.grad_syncs for p in grad_sync.parameters)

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

    # fabric.backward

    def backward(self, loss: Tensor, weight: Any, args: Any, kwargs: Any) -> None:
        """See `Fabric.backward`."""
        weight = self._checked_weight(weight)
        self.backwards += 1
        if self.loss_scale or self.uses_weights:
            self._follow_changes()
        self.finalizer.refuse_early_steps()
        grad_syncs = list(self.registry.grad_syncs)
        if self.loss_scale or weight is not None:
            self._strays.check(loss, "fp16's loss scale" if self.loss_scale else "a `weight`", grad_syncs)
        for grad_sync in grad_syncs:
            grad_sync.before_backward(loss)
        self._reached.clear()
        self._in_fabric_backward = self._share.is_in_loss = True
        self._creates_graph = bool(kwargs.get("create_graph"))  # FSDP calls the parameters' hooks without gradients
        try:
            if self._always_communicates:
                self._begin_call()
            if self.loss_scale or self.uses_weights:
                self._rescaling_pass(loss, weight, args, kwargs, grad_syncs)
            else:
                self._run_backward(self._scaled(loss, None, None), args, kwargs, grad_syncs)
                self._after_backward()
        except BaseException as error:
            self._end_pass(error)
            raise
        self._end_pass(None)

    def _checked_weight(self, weight: Any) -> Tensor | None:
        if self.loss_scale and not self.has_optimizer():
            raise UsageError(
                "After an overflow in fp16 the optimizer's step must be skipped, but no optimizer has been set up. "
                "Pass yours to fabric.setup() or fabric.setup_optimizers(), and use what that returns."
            )
        if self._share.check_backward is not None:
            self._share.check_backward(weight is not None)
        if weight is None:
            return None
        if any(grad_sync.in_join for grad_sync in self.registry.grad_syncs):
            raise unsupported_in_join("backward(weight=...)")
        weight = self.weights.checked(weight)
        self.use_weights()
        return torch.zeros_like(weight) if self._share.value == 0 else weight  # a batch of repeats

    def _follow_changes(self) -> None:
        """Find parameters that have appeared since the last pass, before they get scaled or weighted gradients."""
        for record in filter(self.registry.has_changed, self.registry.optimizers):
            self.assign(record)
        if self._needs_hooks:
            self._install_hooks()

    def _rescaling_pass(
        self, loss: Tensor, weight: Tensor | None, args: Any, kwargs: Any, grad_syncs: list[GradSync]
    ) -> None:
        """A pass under a loss scale or with weights.

        The loss is multiplied by one factor, before it is known which states it reaches. So all the gradients that
        exist are brought to that factor, and the final ones that the pass has missed are brought back.
        """
        states: list[GradState] = list(self.registry.states)
        self.finalizer.before_pass(states)
        if self.uses_weights:
            self.weights.forget_cleared(states, next_is_weighted=weight is not None)
        normalizer, is_agreed, exact = None, True, None
        if weight is not None:
            normalizer, is_agreed, exact = self._choose_normalizer(weight, states, grad_syncs)
        settled = {state: state.normalizer for state in states if state.phase is not Phase.ACCUMULATING}
        for state in states:
            state.rescale(self.loss_scale.value if self.loss_scale else None, normalizer)
        self._share.own_normalizer = None if is_agreed else normalizer

        with zero_gradients_without_weight(loss, weight):
            self._run_backward(self._scaled(loss, weight, normalizer), args, kwargs, grad_syncs)

        counted = self._after_backward(weight, normalizer, may_reduce=is_agreed, exact=exact)
        for state, own_normalizer in settled.items():
            if state not in counted:
                self.finalizer.after_missed_pass(state, own_normalizer)

    def _choose_normalizer(
        self, weight: Tensor, states: list[GradState], grad_syncs: list[GradSync]
    ) -> tuple[Tensor, bool, GradState | None]:
        """What to divide a weighted loss by, whether all ranks have that value, and the state whose mean it gives.

        Any value leads to the same final gradients, since each state is then divided by its own sum of weights. That
        division is saved for the newest state, which in most programs is the only one.
        """
        synchronises = all(grad_sync.sync_enabled for grad_sync in grad_syncs)
        if not synchronises and self.loss_scale is None:
            return self.weights.one, True, None  # gradients add up as they would by hand
        # In fp16, a running mean keeps a large weight from overflowing.
        newest = next((state for state in states if state.number == self.registry.state_count), None)
        total = weight if newest is None or newest.weight_sum is None else newest.weight_sum + weight
        may_reduce = self._always_communicates or any(g.has_run_forward and g.will_reduce() for g in grad_syncs)
        if self._is_distributed and not (synchronises or may_reduce):
            return self.weights.normalizer(total), False, None
        self._begin_call()
        return self.weights.common_normalizer(total), True, newest

    def _scaled(self, loss: Tensor, weight: Tensor | None, normalizer: Tensor | None) -> Tensor:
        """The loss times the loss scale, and times its weight or else this rank's share of the batch."""
        if weight is None and self._share.value is not None:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._share.value
        factor: Any = self.loss_scale.value if self.loss_scale else None
        if weight is not None:
            factor = weight / normalizer if factor is None else weight / normalizer * factor  # type: ignore[operator]
        if factor is None:
            return loss
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        return loss * factor.to(loss.device, loss.dtype)

    def _run_backward(self, loss: Tensor, args: Any, kwargs: Any, grad_syncs: list[GradSync]) -> None:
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
        self._reached.update(grad_sync for grad_sync in grad_syncs if grad_sync.was_reached())

    # During any backward pass

    def on_grad_ready(self, grad_sync: GradSync) -> None:
        """Called by autograd for each gradient of a module."""
        if grad_sync in self._reached:
            return
        if not self._in_fabric_backward and not self._reached:
            self._begin_bare_backward()
        self._reached.add(grad_sync)
        self._creates_graph |= torch.is_grad_enabled()
        grad_sync.on_first_gradient(creates_graph=torch.is_grad_enabled())
        if grad_sync.will_reduce() and not grad_sync.is_outside_models:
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
            call = self._comm.call("backward")
            call.__enter__()
            self._call = call

    def _end_pass(self, error: BaseException | None) -> None:
        call, self._call = self._call, None
        self._reached.clear()
        self._in_fabric_backward = self._share.is_in_loss = self._creates_graph = False
        self._share.own_normalizer = None
        self._comm.timeline.end()
        if call is not None:
            call.__exit__(None, error, None)

    # A `loss.backward()` that the user has called directly

    def _begin_bare_backward(self) -> None:
        if self.loss_scale:
            raise UsageError(
                f"loss.backward() skips the loss scale that precision={self.strategy.precision.precision!r} needs. "
                "Call fabric.backward(loss)."
            )
        if self._share.check_backward is not None:
            self._share.check_backward(False)
        self._share_hooks.require_added()
        self.finalizer.refuse_early_steps()
        self._has_seen_bare_backward = True
        torch_private.queue_after_backward(self._queue_end_of_bare_backward)

    def _queue_end_of_bare_backward(self) -> None:
        """Queued once more, so as to come after the callbacks that DDP and FSDP have queued."""
        if torch_private.is_inside_autograd_node():  # a reentrant checkpoint runs a pass inside the pass
            torch_private.queue_after_outer_backward(self._queue_end_of_bare_backward)
        else:
            torch_private.queue_after_backward(self._end_bare_backward)

    def _end_bare_backward(self) -> None:
        self.backwards += 1
        try:
            self._after_backward()
        finally:
            self._end_pass(None)

    # After any backward pass

    def _after_backward(
        self,
        weight: Tensor | None = None,
        normalizer: Tensor | None = None,
        may_reduce: bool = True,
        exact: GradState | None = None,
    ) -> list[GradState]:
        """Reduce, record the pass, and make final what it has synchronised. Returns the states that it counts for."""
        grad_syncs = [grad_sync for grad_sync in self.registry.grad_syncs if grad_sync in self._reached]
        for grad_sync in reversed(grad_syncs):
            grad_sync.send_remaining()
        is_reduced = {g: g.after_backward(may_reduce) for g in grad_syncs if not g.is_outside_models}
        if is_reduced:
            synchronises = any(is_reduced.values())
        else:
            synchronises = bool(grad_syncs) and may_reduce and all(g.sync_enabled for g in self.registry.grad_syncs)
        # In torch's Join, the ranks that have finished answer a module's reduction and nothing else.
        synchronises &= not any(grad_sync.in_join for grad_sync in self.registry.grad_syncs)
        counted = self._counted_states(synchronises)

        to_finalize = []
        for state in counted:
            grad_sync = state.grad_sync
            if grad_sync.is_outside_models:  # other ranks may have reached it
                state.record_backward(weight, normalizer, is_reduced=not grad_sync.is_distributed)
            else:
                state.record_backward(weight, normalizer, is_reduced.get(grad_sync))
            if is_reduced.get(grad_sync, synchronises and grad_sync.sync_enabled):
                to_finalize.append(state)
            else:
                state.observe()
        require_one_kind(counted)
        self.finalizer.after_pass(to_finalize, exact)
        self.noise.after_pass()
        if self._creates_graph and self._comm.size > 1:
            second_order.refuse_differentiation(p for s in counted if s.grad_sync.is_distributed for p in s.parameters)
        return counted

    def _counted_states(self, synchronises: bool) -> list[GradState]:
        """The trained states of the modules that a pass has reached, and all others of those states' optimizers.

        The parameters that it has missed had a gradient of zero.
        """
        states: list[GradState] = [state for state in self.registry.states if state.is_trained]
        reached = {state.number for state in states if state.grad_sync in self._reached}
        if synchronises and self.registry.has_optimizer_without_model and self._comm.size > 1:
            self._begin_call()  # all ranks reach the same modules, but only some may reach such an optimizer
            reached = set().union(*self._comm.all_gather_object(reached))
        optimizers = {state.optimizer_number for state in states if state.number in reached} - {None}
        return [state for state in states if state.number in reached or state.optimizer_number in optimizers]


def _grad_ready_hook(
    engine: "weakref.ref[GradientEngine]", grad_sync: "weakref.ref[GradSync]"
) -> Callable[[Tensor], None]:
    def hook(parameter: Tensor) -> None:
        if (live_grad_sync := grad_sync()) is not None and (live_engine := engine()) is not None:
            live_engine.on_grad_ready(live_grad_sync)

    return hook


def _as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, Tensor | torch.autograd.graph.GradientEdge):
        return [inputs]
    return list(inputs.values() if isinstance(inputs, Mapping) else inputs)
