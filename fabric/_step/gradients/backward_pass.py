"""The backward pass that is under way: which set-up modules it has reached, and whether it communicates.

Each parameter has a hook that reports its module. The first hook of a `loss.backward()` that the user has called
directly is also how fabric learns of that pass.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fabric._core.tensors import torch_private
from fabric._parallel.grad_sync import GradSync
from fabric._step.gradients import parameter_hooks
from fabric._step.gradients.grad_state import GradState
from fabric._step.gradients.registry import Registry
from fabric._step.gradients.share_hooks import ShareHooks
from fabric.strategies import Strategy


@dataclass(frozen=True)
class Weighting:
    """How one pass is weighted. Its loss is multiplied by `weight / normalizer`."""

    weight: Tensor | None = None
    normalizer: Tensor | None = None
    is_agreed: bool = True
    """Whether all ranks have this normalizer. Until they do, they cannot reduce."""
    is_mean_of: GradState | None = None
    """The state whose sum of weights the normalizer is, and which so needs no further division."""
    around: Callable[[Tensor], AbstractContextManager[None]] = lambda loss: nullcontext()
    """Gives the context in which the pass of a loss runs."""


UNWEIGHTED = Weighting()


class BackwardPass:
    """Follows the passes through one Fabric's modules."""

    def __init__(
        self, strategy: Strategy, registry: Registry, before_bare: Callable[[], None], after_bare: Callable[[], None]
    ) -> None:
        """The two functions are called at the first gradient of a bare `loss.backward()`, and at its end."""
        self._registry, self._before_bare, self._after_bare = registry, before_bare, after_bare
        self._comm, self._share = strategy.mesh.gradient_comm, strategy.comm.batch_share
        self.share_hooks = ShareHooks(self._share, registry)
        self._hooked: weakref.WeakSet[GradSync] = weakref.WeakSet()
        self.has_lazy_parameters = False
        """Whether `hook_parameters` has had to leave a module out."""
        self.always_communicates = False
        """Whether a module was ever set up whose passes communicate even under `no_backward_sync`."""
        self.is_distributed = False
        """Whether a module was ever set up whose gradients other ranks take part in."""

        self.reached: set[GradSync] = set()
        self.creates_graph = False
        self._call: AbstractContextManager[None] | None = None

    # Set-up

    def add_module(self, grad_sync: GradSync) -> None:
        """Called before a module is registered."""
        for parameter in grad_sync.parameters:
            parameter_hooks.remove_hook(parameter)
        # A model that has been dropped may or may not have been collected yet. From here on it has no say.
        for other in self._registry.grad_syncs:
            other.has_run_forward = False
        self.always_communicates |= grad_sync.backward_communicates
        self.is_distributed |= grad_sync.is_distributed

    def hook_parameters(self) -> None:
        """Hook the parameters that have no hook yet. A lazy layer can get one only after its first forward."""
        self.has_lazy_parameters = False
        for grad_sync in self._registry.grad_syncs:
            if grad_sync in self._hooked:
                continue
            if any(map(nn.parameter.is_lazy, grad_sync.parameters)):
                self.has_lazy_parameters = True
                continue
            self._hooked.add(grad_sync)
            hook = _gradient_hook(weakref.ref(self), weakref.ref(grad_sync))
            unhooked = grad_sync.stand_in_for_hooks(hook)
            for parameter in grad_sync.parameters:
                if parameter not in unhooked:
                    parameter_hooks.set_hook(parameter, hook)

    # During a pass

    @contextmanager
    def of_fabric(self, creates_graph: bool) -> Iterator[None]:
        """The context of `fabric.backward`."""
        self.reached.clear()
        self.share_hooks.note_pass(is_bare=False)
        self._share.is_in_loss, self.creates_graph = True, creates_graph
        try:
            if self.always_communicates:
                self.begin_call()
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def on_gradient(self, grad_sync: GradSync) -> None:
        """Called by autograd for the first gradient of a module."""
        if not self._share.is_in_loss and not self.reached:
            self._before_bare()
            self.share_hooks.note_pass(is_bare=True)
            torch_private.queue_after_backward(self._queue_end_of_bare_pass)
        self.reached.add(grad_sync)
        self.creates_graph |= torch.is_grad_enabled()
        grad_sync.on_first_gradient(creates_graph=torch.is_grad_enabled())
        if grad_sync.will_reduce() and not grad_sync.is_outside_models:
            self.begin_call()
            if self._comm.size > 1 and self._comm.timeline.is_recording():
                # Queued now, so as to come before DDP's wait for its buckets.
                torch_private.queue_after_backward(self._begin_waiting)

    def begin_call(self) -> None:
        """A pass counts as one synchronising call, from the moment that it is known to communicate."""
        if self._call is None:
            call = self._comm.call("backward")
            call.__enter__()
            self._call = call

    def _begin_waiting(self) -> None:
        """All gradients are computed, so the rest of the pass is their reduction."""
        if self._call is not None and not torch_private.is_inside_autograd_node():
            self._comm.begin_waiting()

    # At its end

    def finish_reducing(self, may_reduce: bool) -> tuple[dict[GradSync, bool], bool]:
        """Returns whether each module that the pass has reached is now reduced, and whether the pass synchronises."""
        all_modules = list(self._registry.grad_syncs)
        reached = [grad_sync for grad_sync in all_modules if grad_sync in self.reached]
        for grad_sync in reversed(reached):
            grad_sync.send_remaining()
        is_reduced = {one: one.after_backward(may_reduce) for one in reached if not one.is_outside_models}
        if is_reduced:
            synchronises = any(is_reduced.values())
        else:
            synchronises = bool(reached) and may_reduce and all(one.sync_enabled for one in all_modules)
        # In torch's Join, the ranks that have finished answer a module's reduction and nothing else.
        return is_reduced, synchronises and not any(one.in_join for one in all_modules)

    def counted_states(self, synchronises: bool) -> list[GradState]:
        """The trained states of the modules that the pass has reached, and all others of those states' optimizers.

        The parameters that it has missed had a gradient of zero.
        """
        states: list[GradState] = [state for state in self._registry.states if state.is_trained]
        reached = {state.number for state in states if state.grad_sync in self.reached}
        if synchronises and self._registry.has_optimizer_without_model and self._comm.size > 1:
            self.begin_call()  # all ranks reach the same modules, but only some may reach such an optimizer
            reached = set().union(*self._comm.all_gather_object(reached))
        optimizers = {state.optimizer_number for state in states if state.number in reached} - {None}
        return [state for state in states if state.number in reached or state.optimizer_number in optimizers]

    def _queue_end_of_bare_pass(self) -> None:
        """Queued once more, so as to come after the callbacks that DDP and FSDP have queued."""
        if torch_private.is_inside_autograd_node():  # a reentrant checkpoint runs a pass inside the pass
            torch_private.queue_after_outer_backward(self._queue_end_of_bare_pass)
        else:
            torch_private.queue_after_backward(self._end_bare_pass)

    def _end_bare_pass(self) -> None:
        try:
            self._after_bare()
        finally:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        call, self._call = self._call, None
        self.reached.clear()
        self._share.is_in_loss = self.creates_graph = False
        self._share.own_normalizer = None
        self._comm.timeline.end()
        if call is not None:
            call.__exit__(None, error, None)


def _gradient_hook(
    backward_pass: "weakref.ref[BackwardPass]", grad_sync: "weakref.ref[GradSync]"
) -> Callable[[Tensor], None]:
    def hook(parameter: Tensor) -> None:
        live_pass, live_grad_sync = backward_pass(), grad_sync()
        if live_pass is not None and live_grad_sync not in live_pass.reached and live_grad_sync is not None:
            live_pass.on_gradient(live_grad_sync)

    return hook
