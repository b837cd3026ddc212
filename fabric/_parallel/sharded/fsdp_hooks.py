"""The hooks that fabric adds to one FSDP unit, around FSDP's own. `fsdp_units.py` says what they are for.

forward:   _before_gather, FSDP gathers, _after_gather, the module, _before_reshard, FSDP frees, _after_reshard
backward:  on_backward, FSDP gathers, the module's nodes, fill_unused_grads, FSDP reduces and frees
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from fabric._comm.communicator import Communicator
from fabric._core.tensors import graphs, torch_private, tree
from fabric._core.tensors.shards import is_sharded
from fabric._parallel.sharded import fp32_layers, refusals
from fabric._parallel.unwrap import without_hooks
from fabric._precision.casting import WriteBack
from fabric._precision.weight_dtypes import HALF_DTYPES
from fabric.errors import UsageError

_METHOD = "_fabric_call_gathered"


class Unit:
    """A module that `fully_shard` was applied to.

    Args:
        name: What errors call it.
        module: The module.
        comm: All ranks, whose timeline records the waits for FSDP's collectives.
        on_forward: Called with `name` before the unit is gathered for a forward.
        on_backward: Called with the gradient before the unit is gathered for a backward pass.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        comm: Communicator,
        on_forward: Callable[[str], None],
        on_backward: Callable[[Tensor], None],
    ) -> None:
        self.name, self.module, self.records = name, module, torch_private.fsdp_parameters(module)
        self.is_offloaded = any(record.offload_to_cpu and record.device.type != "cpu" for record in self.records)
        self.gathers_in_16_bits = any(record.mp_policy.param_dtype in HALF_DTYPES for record in self.records)
        self.before_reduction: Callable[[Tensor], None] | None = None
        """Called with one of the parameters, in place of a gradient hook on each."""
        self.may_be_used_elsewhere = False
        """Whether other ranks may have gradients for this unit in a backward pass that gives this rank none."""
        self._comm, self._on_forward, self._on_backward = comm, on_forward, on_backward
        self._slots = [
            (record, owner, name) for record in self.records for owner, name in torch_private.fsdp_slots(record)
        ]
        self._reduces = True
        self._frozen = list(self.records)
        """The parameters that have been frozen in every forward so far."""
        self._without_hooks = list(self.records)
        """The parameters whose gathered form does not run the shard's gradient hooks, since it has had none."""
        self._arguments: list[Any] = []
        """A stack with an entry for each forward under way: its arguments, and then their `WriteBack`."""
        self._filled: set[Tensor] = set()
        """The shards that were given zeros in this backward pass, and had no gradient before it."""
        self._used: set[Tensor] = set()
        """The shards that this backward pass has given a gradient."""

        module.register_forward_pre_hook(_uncompiled(self._before_gather), prepend=True, with_kwargs=True)
        module.register_forward_pre_hook(_uncompiled(self._after_gather), with_kwargs=True)
        module.register_forward_hook(_uncompiled(self._before_reshard), prepend=True, always_call=True)
        module.register_forward_hook(_uncompiled(self._after_reshard))
        vars(module)[_METHOD] = self._call_gathered
        register_fsdp_forward_method(module, _METHOD)
        for record in self.records:
            if record.sharded_param.requires_grad:
                record.sharded_param.register_hook(refusals.OwnHook(refusals.refuse_direct_gradient))
        if self.gathers_in_16_bits:
            fp32_layers.add_hooks(module)

    def set_reduces(self, enabled: bool) -> None:
        """Say whether backward passes reduce its gradients, or accumulate them at full size."""
        self._reduces = enabled
        self.module.set_requires_gradient_sync(enabled, recurse=False)

    # Which parameters the modules hold

    def has_been_gathered(self) -> bool:
        """Whether FSDP has made the buffers that it gathers this unit into."""
        return not self.records or torch_private.fsdp_gathered(self.records[0]) is not None

    def is_gathered(self) -> bool:
        """Whether those buffers hold the weights now."""
        return torch_private.fsdp_is_gathered(self.module)

    def show_shards(self) -> None:
        """Put the shards into the modules, while the unit stays gathered."""
        self.check_not_replaced()
        for record, owner, name in self._slots:
            torch_private.parameter_slots(owner)[name] = record.sharded_param

    def show_gathered(self) -> None:
        """The reverse of `show_shards`."""
        self.check_not_replaced()
        for record, owner, name in self._slots:
            gathered: Any = torch_private.fsdp_gathered(record)
            torch_private.parameter_slots(owner)[name] = gathered.requires_grad_(record.sharded_param.requires_grad)

    def check_not_replaced(self) -> None:
        """FSDP puts its own parameter into each module whenever it gathers or frees one, over whatever is there."""
        for record, owner, name in self._slots:
            found = torch_private.parameter_slots(owner).get(name)
            if torch_private.fsdp_has_made(record, found):
                continue
            if is_sharded(found) and not self.has_been_gathered():
                continue  # FSDP adopts it at the first forward
            raise UsageError(
                f"{type(owner).__name__}.{name} was replaced or removed after FSDP had sharded it, as an assignment, "
                "pruning, a parametrization or functional_call does, and FSDP would put the old one back. Do that "
                "before set-up, replace the whole layer, or use strategy='ddp_sharded'."
            )

    # Forward: each of the four hooks runs just before or after one of FSDP's two

    @property
    def is_running(self) -> bool:
        """Whether a forward of this unit is under way."""
        return bool(self._arguments)

    def call_method(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a method as one forward of this unit, however often it calls `forward` itself."""
        depth = len(self._arguments)
        try:
            self._before_gather(self.module, args, kwargs)
            with without_hooks([self.module], ("torch.distributed.fsdp", __name__)):
                output = getattr(self.module, _METHOD)(method, *args, **kwargs)
        finally:  # an activation checkpoint stops its recomputation with an exception
            del self._arguments[depth:]
        self._after_reshard(self.module, args, output)
        return output

    def _call_gathered(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._after_gather(self.module, args, kwargs)
        return self._before_reshard(self.module, args, method(*args, **kwargs))

    def _before_gather(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._arguments.append((args, kwargs))
        self._on_forward(self.name)
        if torch_private.is_inside_backward() and self.records and not self.is_gathered():
            self.module.unshard()  # torch 2.9 does not, when a checkpoint recomputes the second of two forwards
        self._comm.begin_waiting()

    def _after_gather(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._comm.timeline.end()
        self._pass_hooks_on()
        self._follow_unfreezing()
        for tensor in graphs.differentiable((args, kwargs))[:1]:
            reduction = tensor.grad_fn  # the node in which FSDP reduces this unit's gradients
            reduction.register_prehook(lambda _: self.fill_unused_grads())
            if self._comm.timeline.is_recording():
                reduction.register_prehook(lambda _: self._comm.begin_waiting())
                reduction.register_hook(lambda *_: self._comm.timeline.end())
        arguments = refusals.refusing_autograd_grad((args, kwargs), (record.sharded_param for record in self.records))
        # FSDP has copied the dicts and lists among the arguments, to put its hook on the tensors in them.
        self._arguments[-1] = WriteBack(self._arguments[-1], arguments)
        return arguments

    def _before_reshard(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(write_back := self._arguments.pop(), WriteBack):
            write_back.apply()
        torch.clear_autocast_cache()  # or it would keep its casts of this unit's weights until the model's forward ends
        # FSDP hooks onto the output, and an in-place change of a view would drop that hook.
        output = tree.map_tensors(_clone_if_view, output)
        for tensor in graphs.differentiable(output):
            tensor.register_hook(self._on_backward)
            if self._comm.timeline.is_recording():
                tensor.register_hook(lambda _: self._comm.begin_waiting())
        return output

    def _after_reshard(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._comm.timeline.is_recording():
            for tensor in graphs.differentiable(output):
                tensor.register_hook(lambda _: self._comm.timeline.end())

    def _pass_hooks_on(self) -> None:
        """The user's `register_hook` is on the shard, but it is the gathered parameter that autograd differentiates."""
        for record in [record for record in self._without_hooks if refusals.users_hooks(record.sharded_param)]:
            gathered = torch_private.fsdp_gathered(record)
            if gathered is not None and gathered.requires_grad:
                gathered.register_hook(partial(refusals.run_users_hooks, record.sharded_param))
                self._without_hooks.remove(record)

    def _follow_unfreezing(self) -> None:
        """FSDP takes the dtypes of a unit's gradients from the parameters that train in its first forward."""
        if not any(record.sharded_param.requires_grad for record in self._frozen):
            return
        self._frozen = [record for record in self._frozen if not record.sharded_param.requires_grad]
        dtypes = {record.sharded_param.dtype for record in self.records if record.sharded_param.requires_grad}
        if len(dtypes) > 1:
            raise UsageError(
                f"The block {self.name!r} now trains parameters of {' and '.join(sorted(map(str, dtypes)))}, but FSDP "
                "needs one dtype. Call .float() before fabric.setup() on the layers that you unfreeze later."
            )
        torch_private.fsdp_renew_dtypes(self.module)

    # Backward

    def fill_unused_grads(self) -> None:
        """FSDP packs the gradients that exist into one buffer, so every rank must have the same ones."""
        if not self._reduces:
            return
        has_grad = [bool(torch_private.fsdp_unreduced_grads(record)) for record in self.records]
        if not any(has_grad) and not (self.may_be_used_elsewhere and self.records):
            return  # there is nothing to reduce yet: an earlier forward's part of this pass is still to come
        if self.before_reduction is not None:
            self.before_reduction(self.records[0].sharded_param)
        for record, is_used in zip(self.records, has_grad, strict=True):
            shard, gathered = record.sharded_param, torch_private.fsdp_gathered(record)
            if is_used:
                self._used.add(shard)
            elif gathered is not None and gathered.requires_grad:
                gathered.grad = torch.zeros_like(gathered)
                if shard.grad is None:
                    self._filled.add(shard)
        torch_private.fsdp_match_accumulated_dtype(self.records)

    def take_unused(self) -> set[Tensor]:
        """The shards to whose gradient this rank has contributed nothing but the zeros that were filled in."""
        unused, self._filled, self._used = self._filled - self._used, set(), set()
        self.may_be_used_elsewhere = False
        return unused


def call_with_units(units: list[Unit], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function as one forward of each of these units. The first is the outermost."""
    if not units:
        return function(*args, **kwargs)
    first, *others = units
    return first.call_method(lambda *args, **kwargs: call_with_units(others, function, args, kwargs), args, kwargs)


def _uncompiled(method: Any) -> MethodType:
    """`torch.compiler.disable` for a bound method."""
    return MethodType(torch.compiler.disable(method.__func__), method.__self__)


def _clone_if_view(tensor: Tensor) -> Tensor:
    is_view = torch_private.view_base(tensor) is not tensor
    return tensor.clone() if is_view and tensor.requires_grad else tensor
