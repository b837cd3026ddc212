"""What `model._forward_module` is under DDP, where Lightning has torch's `DistributedDataParallel`.

Programs use it for `.module`, for `no_sync()`, and for torch's `Join`, in which ranks take unequal numbers of steps.
Under `Join`, gradients are reduced after backward, and a rank that has finished takes part with gradients of zero.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms import Join, Joinable, JoinHook
from typing_extensions import override

from fabric._parallel.batch_norm import is_synchronised
from fabric._parallel.grad_sync import AllReduceGradSync
from fabric._step.gradients.grad_state import GradState
from fabric.errors import UsageError
from fabric.plugins.precision.precision import Precision


def unsupported_in_join(what: str) -> UsageError:
    """The error for something that needs a collective which the finished ranks of a `Join` would not answer."""
    return UsageError(
        f"torch's Join does not work with {what}. In its place, write `for batch in fabric.in_step(batches):`, "
        "which ends with the rank that has the fewest."
    )


def forward_module(wrapper: Any) -> nn.Module:
    """The `_forward_module` of a `FabricModule`: its original, the compiled form of that, or a stand-in for DDP."""
    grad_sync, states = wrapper._fabric_grad_sync, wrapper._fabric_record.states
    if not isinstance(grad_sync, AllReduceGradSync) or grad_sync.backward_communicates:
        return wrapper._fabric_entry
    return DistributedModule(grad_sync, states, wrapper._fabric_forward, wrapper._fabric_precision)


class DistributedModule(nn.Module, Joinable):
    """Calls a module so that its gradients are reduced, but outside the precision's autocast."""

    def __init__(
        self, grad_sync: AllReduceGradSync, states: list[GradState], forward: Callable[..., Any], precision: Precision
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.module = grad_sync.module
        self._grad_sync, self._states, self._precision = grad_sync, states, precision
        vars(self)["_forward"] = forward

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_forward"](*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """See `Fabric.no_backward_sync`."""
        return self._grad_sync.no_sync()

    def join(self, **kwargs: Any) -> Join:
        """A `Join` of this module alone."""
        return Join([self], **kwargs)

    @property
    @override
    def join_device(self) -> torch.device:
        return self._grad_sync.comm.device

    @property
    @override
    def join_process_group(self) -> Any:
        return self._grad_sync.comm.process_group

    @override
    def join_hook(self, **kwargs: Any) -> JoinHook:
        if self._precision.scales_loss:
            raise unsupported_in_join(f"precision={self._precision.precision!r}, whose loss scale all ranks share")
        if not kwargs.get("divide_by_initial_world_size", True):
            raise unsupported_in_join("divide_by_initial_world_size=False")
        if any(state.companions for state in self._states):
            raise unsupported_in_join("an optimizer that also has parameters outside the set-up model")
        if any(map(is_synchronised, self.module.modules())):
            raise unsupported_in_join("batch norm over the global batch, which sync_batchnorm=False turns off")
        self._grad_sync.joinable = self
        return _ReduceZeros(self._grad_sync)


class _ReduceZeros(JoinHook):
    def __init__(self, grad_sync: AllReduceGradSync) -> None:
        self._grad_sync = grad_sync

    @override
    def main_hook(self) -> None:
        """Called on a rank that has finished, for each reduction that the others still make."""
        grad_sync = self._grad_sync
        grad_sync.joinable = None
        own_grads = [parameter.grad for parameter in grad_sync.parameters]
        for parameter in grad_sync.parameters:
            parameter.grad = None
        with grad_sync.comm.call("backward"):
            grad_sync.reduce(grad_sync.parameters)
        for parameter, grad in zip(grad_sync.parameters, own_grads, strict=True):
            parameter.grad = grad

    @override
    def post_hook(self, is_last_joiner: bool) -> None:
        """Give all ranks the weights of one that has taken every step."""
        grad_sync, comm = self._grad_sync, self._grad_sync.comm
        grad_sync.joinable = None
        with comm.call("Join"):
            source = comm.all_gather_object(is_last_joiner).index(True)
            comm.broadcast_coalesced([*grad_sync.parameters, *grad_sync.module.buffers()], source)
