"""How the gradients of one set-up module are reduced across ranks.

The gradient engine calls a `GradSync` around each forward and each backward pass. A subclass may reduce during the
pass or at its end. Whatever is still unreduced when gradients are made final is given to `reduce`.
Averaging what is already equal changes nothing, so it is always safe to reduce once more.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms import Join, Joinable
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private
from fabric._parallel.placement import persistent_buffers


class GradSync:
    """The base case: one process, with nothing to reduce."""

    is_distributed = False
    """Whether other ranks take part in its gradients."""
    backward_communicates = False
    """Whether every backward pass communicates from its start, even under `no_backward_sync`."""
    is_outside_models = False
    """Whether its parameters are an optimizer's, and in no set-up model. No forward then announces a pass."""
    joinable: Joinable | None = None
    """What stands for the module in torch's `Join`, until this rank has finished its loop there."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters: list[Tensor] = list(module.parameters())
        """Those that it reduces: the module's at set-up, except any that an earlier set-up module has."""
        self.sync_enabled = True
        """False inside `no_backward_sync`."""
        self.has_run_forward = False
        """Whether a forward with gradients has run since the last step."""
        self.needs_init = False
        """Whether tensors from the meta device may still lack values."""

    @property
    def in_join(self) -> bool:
        """Whether other ranks may have finished inside `Join`, where they answer a full reduction and nothing else."""
        return self.joinable is not None and torch_private.is_join_enabled(self.joinable)

    @property
    def keeps_local_gradients(self) -> bool:
        """Whether a pass under `no_backward_sync` leaves `.grad` with other values than the ranks' mean."""
        return False

    def wrap_forward(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Wrap the module's call, or a marked method, so that its backward pass is reduced."""
        return function

    def wrap_method(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Wrap an unmarked method that is given tensors."""
        return function

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which backward passes leave gradients unreduced."""
        before, self.sync_enabled = self.sync_enabled, False
        try:
            yield
        finally:
            self.sync_enabled = before

    def will_reduce(self) -> bool:
        """Whether a backward pass that reached the module now would communicate."""
        return False

    def before_backward(self, loss: Tensor) -> None:
        """Called before each `fabric.backward`, whether or not it will reach the module."""

    def backward_inputs(self, inputs: list[Any]) -> list[Any]:
        """What `backward(inputs=...)` must be given, so that the parameters among `inputs` get their gradients."""
        return inputs

    def stand_in_for_hooks(self, hook: Callable[[Tensor], None]) -> set[Tensor]:
        """Return the parameters that must get no gradient hook, and call `hook` when they have gradients."""
        return set()

    def on_first_gradient(self, creates_graph: bool) -> None:
        """Called at the module's first gradient in each backward pass."""

    def was_reached(self) -> bool:
        """Whether the backward pass that has just run reached the module without yet giving any `.grad` a value."""
        return False

    def send_remaining(self) -> None:
        """Called before any `after_backward` of a pass, latest model first, to send what other ranks sent during it."""

    def after_backward(self, may_reduce: bool) -> bool:
        """Called after a backward pass that reached the module. Returns whether the pass has synchronised it."""
        return self.sync_enabled

    def explain(self, error: RuntimeError) -> str | None:
        """The cause of an error that torch raised in a method or a backward pass, and the fix, if it knows them."""
        return None

    def reduce(self, parameters: Iterable[Tensor]) -> None:
        """Reduce the gradients of these parameters of the module, which a backward pass has left unreduced."""

    def unreduced_grads(self) -> dict[Tensor, list[Tensor]]:
        """Gradients that have been computed but are not yet in `.grad`, by parameter."""
        return {}

    def before_step(self) -> None:
        """Called before an optimizer changes the module's parameters."""
        self.has_run_forward = False

    def full_parameters(self, module: nn.Module) -> AbstractContextManager[None]:
        """A context in which those of its parameters that lie in `module` are not sharded."""
        return nullcontext()

    def on_parameters_shared(self) -> None:
        """Called when another model is set up that uses some, but not all, of these parameters."""

    def fix_submodules(self) -> None:
        """Called at set-up if parts of the module are hidden, just before they are put back."""

    def close(self) -> None:
        """Called before the module is set up again, and gets another `GradSync`."""


class AllReduceGradSync(GradSync):
    """Every rank has the whole module. Gradients are averaged after backward, in flat buffers."""

    is_distributed = True

    def __init__(self, module: nn.Module, comm: Communicator, broadcast_buffers: bool = True) -> None:
        super().__init__(module)
        self.comm = comm
        self._buffers = persistent_buffers(module) if broadcast_buffers else {}

    @property
    @override
    def keeps_local_gradients(self) -> bool:
        return self.comm.size > 1 and not self.backward_communicates

    @override
    def wrap_forward(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self.has_run_forward = True
            return function(*args, **kwargs)

        return forward

    @override
    def will_reduce(self) -> bool:
        return self.sync_enabled

    @override
    def after_backward(self, may_reduce: bool) -> bool:
        if not (may_reduce and self.will_reduce()):
            return False
        self.reduce(self.parameters)
        return True

    @override
    def reduce(self, parameters: Iterable[Tensor]) -> None:
        if self.joinable is not None and self.in_join:
            Join.notify_join_context(self.joinable)
            parameters = self.parameters
        average_gradients(parameters, self.comm)
        self.broadcast_buffers()

    def broadcast_buffers(self) -> None:
        """Give every rank the first one's buffers, such as batch-norm statistics."""
        if self._buffers and self.comm.size > 1:
            from fabric._parallel import buffer_sync

            buffer_sync.broadcast(self._buffers, self.comm)


def average_gradients(parameters: Iterable[Tensor], comm: Communicator) -> None:
    """Average `.grad` in place. A parameter that some ranks did not use counts as zero there."""
    if comm.size > 1 and (trained := [parameter for parameter in parameters if parameter.requires_grad]):
        from fabric._parallel import flat_average

        flat_average.average(trained, comm)
