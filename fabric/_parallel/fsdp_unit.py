"""The hooks that fabric adds to one FSDP unit, beside FSDP's own. `fsdp.py` says what they are for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core import graphs, torch_private, tree
from fabric._core.casting import WriteBack
from fabric._core.weight_dtypes import HALF_DTYPES
from fabric._parallel import fp32_layers
from fabric._parallel.fsdp_edits import GatheredEdits
from fabric.errors import UsageError


@dataclass
class Activity:
    """What the units of one model have seen, and what they must all know."""

    comm: Communicator
    reduces: bool = True
    """False while FSDP accumulates gradients at full size."""
    running: int = 0
    """How many units are inside their forward."""
    reached: bool = False
    """Whether a backward pass has entered a unit."""
    created_graph: bool = False
    """Whether such a pass was recording a graph of its own, by `create_graph=True`."""
    gathered: set[Tensor] = field(default_factory=set)
    """The full-size parameters that stand in for the shards. They have memory only while their unit is gathered."""
    edits: GatheredEdits = field(default_factory=GatheredEdits)
    entered: list["Unit"] = field(default_factory=list)
    """The units that the backward pass under way has entered."""

    def at_end_of_backward(self) -> None:
        """Runs before FSDP's own callback, which reduces the units whose inputs need no gradient."""
        units, self.entered = self.entered, []
        for unit in units:
            unit.fill_unused_grads()
        if not torch_private.is_inside_autograd_node():
            self.comm.begin_waiting()
            torch_private.queue_after_backward(self.comm.timeline.end)
        # With cpu_offload, FSDP would have the host wait for each gradient in turn. Once is enough.
        offloaded = [unit.module for unit in reversed(units) if unit.is_offloaded]
        if events := [event for unit in offloaded for event in torch_private.fsdp_take_offload_events(unit)]:
            stream = torch.get_device_module().current_stream()
            for event in events:
                stream.wait_event(event)
            stream.synchronize()


def _uncompiled(method: Any) -> MethodType:
    """`torch.compiler.disable` for a bound method. As a decorator, it would import the compiler along with fabric."""
    return MethodType(torch.compiler.disable(method.__func__), method.__self__)


class Unit:
    """A module that `fully_shard` was applied to."""

    def __init__(self, name: str, module: Any, activity: Activity, on_forward: Callable[[str], None]) -> None:
        """`on_forward` is called with `name` before the unit is gathered for a forward."""
        self.name, self.module, self.records = name, module, torch_private.fsdp_parameters(module)
        self.is_offloaded = any(record.offload_to_cpu and record.device.type != "cpu" for record in self.records)
        self.gathers_in_16_bits = any(record.mp_policy.param_dtype in HALF_DTYPES for record in self.records)
        self._frozen = list(self.records)
        """The parameters that have been frozen in every forward so far."""
        self.before_reduction: Callable[[Tensor], None] | None = None
        """Called with one of the parameters, in place of a gradient hook on each."""
        self._activity, self._on_forward = activity, on_forward
        self._arguments: list[Any] = []
        """A stack with an entry for each forward under way: its arguments, and then their `WriteBack`."""
        self._filled: set[int] = set()
        """The parameters that were given zeros in this backward pass, and had no gradient before it."""
        self._used: set[int] = set()
        """The parameters that this backward pass has given a gradient."""
        self._without_hooks = list(self.records)
        """The parameters whose gathered form does not run the shard's gradient hooks, since it has had none."""
        module.register_forward_pre_hook(_uncompiled(self._before_gather), prepend=True, with_kwargs=True)
        module.register_forward_pre_hook(_uncompiled(self._after_gather), with_kwargs=True)
        module.register_forward_hook(_uncompiled(self._after_forward), prepend=True, always_call=True)
        for record in self.records:
            if record.sharded_param.requires_grad:
                record.sharded_param.register_hook(_DirectGradient(module, record.sharded_param.placements))
        for layer in _own_layers(module):
            layer.register_forward_hook(self._after_layer)
        if self.gathers_in_16_bits:
            fp32_layers.add_hooks(module, _own_layers(module))

    def has_been_gathered(self) -> bool:
        """Whether FSDP has made the buffers that it gathers this unit into."""
        return not self.records or torch_private.fsdp_gathered(self.records[0]) is not None

    def is_gathered(self) -> bool:
        """Whether the module holds full copies of its parameters in place of the shards."""
        return torch_private.fsdp_is_gathered(self.module)

    # Forward

    def _before_gather(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._activity.edits.apply()
        self._activity.running += 1
        self._arguments.append((args, kwargs))
        self._on_forward(self.name)
        if torch_private.is_inside_backward() and self.records and not self.is_gathered():
            self.module.unshard()  # torch 2.9 does not, when a checkpoint recomputes the second of two forwards
        self._activity.comm.begin_waiting()

    def _after_gather(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._activity.comm.timeline.end()
        self._activity.gathered.update(map(torch_private.fsdp_gathered, self.records))  # type: ignore[arg-type]
        self._pass_hooks_on()
        self._follow_unfreezing()
        # FSDP has copied the dicts and lists among the arguments, to put its hook on the tensors in them.
        self._arguments[-1] = WriteBack(self._arguments[-1], (args, kwargs))
        for tensor in graphs.differentiable((args, kwargs))[:1]:
            self._hook_reduction(tensor.grad_fn)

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

    def _hook_reduction(self, node: Any) -> None:
        """`node` is the one of the graph in which FSDP reduces this unit's gradients."""
        node.register_prehook(lambda _: self.fill_unused_grads())
        comm = self._activity.comm
        if comm.timeline.is_recording():
            node.register_prehook(lambda _: comm.begin_waiting())
            node.register_hook(lambda *_: comm.timeline.end())

    def _pass_hooks_on(self) -> None:
        """The user's `register_hook` is on the shard, but it is the gathered parameter that autograd differentiates."""
        for record in [record for record in self._without_hooks if _users_hooks(record.sharded_param)]:
            gathered = torch_private.fsdp_gathered(record)
            if gathered is not None and gathered.requires_grad:
                gathered.register_hook(partial(_run_users_hooks, record.sharded_param))
                self._without_hooks.remove(record)

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._activity.running -= 1
        if isinstance(write_back := self._arguments.pop(), WriteBack):
            write_back.apply()
        torch.clear_autocast_cache()  # or it would keep its casts of this unit's weights until the model's forward ends
        # FSDP hooks onto the output, and an in-place change of a view would drop that hook.
        output = tree.map_tensors(_clone_if_view, output)
        self._hook_outputs(output)
        return output

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._hook_outputs(output)

    def _hook_outputs(self, output: Any) -> None:
        for tensor in graphs.differentiable(output):
            base = torch_private.view_base(tensor)  # whose hook survives an in-place change of the view
            (tensor if base.grad_fn is None else base).register_hook(self._on_backward)

    # Backward

    def _on_backward(self, gradient: Tensor) -> None:
        """Backward has reached the output of the unit, or of a layer in it."""
        activity = self._activity
        activity.reached = True
        activity.created_graph |= torch.is_grad_enabled()
        if not torch_private.fsdp_is_in_backward(self.module):
            if not activity.entered:
                activity.edits.apply()
                torch_private.queue_after_backward(activity.at_end_of_backward)
            activity.entered.append(self)
            with activity.comm.waiting():
                torch_private.fsdp_begin_backward(self.module, gradient)

    def fill_unused_grads(self) -> None:
        """FSDP packs the gradients that exist into one buffer, so every rank must have the same ones."""
        if not self._activity.reduces:
            return
        has_grad = [bool(torch_private.fsdp_unreduced_grads(record)) for record in self.records]
        if not any(has_grad):  # there is nothing to reduce yet: an earlier forward's part of this pass is still to come
            return
        if self.before_reduction is not None:
            self.before_reduction(self.records[0].sharded_param)
        for index, record in enumerate(self.records):
            gathered = torch_private.fsdp_gathered(record)
            if has_grad[index]:
                self._used.add(index)
            elif gathered is not None and gathered.requires_grad:
                gathered.grad = torch.zeros_like(gathered)
                if record.sharded_param.grad is None:
                    self._filled.add(index)
        torch_private.fsdp_match_accumulated_dtype(self.records)

    def take_unused(self) -> set[int]:
        """The indices of the parameters whose gradient on this rank is nothing but the zeros that were filled in."""
        unused, self._filled, self._used = self._filled - self._used, set(), set()
        return unused


@dataclass
class _DirectGradient:
    """The hook for the gradient of a loss that uses the shard itself, as a penalty on the weights does."""

    unit: nn.Module
    placements: Any

    def __call__(self, gradient: Any) -> Tensor:
        # autograd is about to add it to `.grad`, which FSDP may still be writing on a stream of its own.
        if (reduced := torch_private.fsdp_reduction_event(self.unit)) is not None:
            if gradient.device.type == "cpu":
                reduced.synchronize()
            else:
                torch.get_device_module().current_stream().wait_event(reduced)
        return gradient.redistribute(placements=self.placements)  # FSDP could not add its own to a replicated one


def _users_hooks(shard: Tensor) -> list[Callable[..., Any]]:
    return [hook for hook in torch_private.gradient_hooks(shard) if not isinstance(hook, _DirectGradient)]


def _run_users_hooks(shard: Tensor, gradient: Tensor) -> Tensor:
    for hook in _users_hooks(shard):
        if (changed := hook(gradient)) is not None:
            gradient = changed.to(gradient.dtype)
    return gradient


def _own_layers(unit: nn.Module) -> Iterator[nn.Module]:
    """The submodules that have parameters of their own, and belong to no unit inside this one."""
    from torch.distributed.fsdp import FSDPModule

    for child in unit.children():
        if not isinstance(child, FSDPModule):
            if next(child.parameters(recurse=False), None) is not None:
                yield child
            yield from _own_layers(child)


def _clone_if_view(tensor: Tensor) -> Tensor:
    is_view = torch_private.view_base(tensor) is not tensor
    return tensor.clone() if is_view and tensor.requires_grad else tensor
