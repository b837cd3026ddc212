"""Running a model that `fully_shard` has sharded.

A unit is a module that `fully_shard` was applied to, which the manual and the errors call a block. FSDP gathers a
unit's weights when its forward begins and when backward reaches its output, and reduces its gradients when backward
leaves through its input. fabric leaves that to FSDP, and adds three things:

- Outside a forward or a backward pass, the modules hold their shards. FSDP keeps some units gathered from one to the
  other, and `zero_grad()`, `.grad` and `parameters()` would otherwise see temporary copies there.
- A parameter that only some ranks used, such as an expert, counts as zero on the others. If none did, it gets no
  gradient, so that weight decay leaves it alone.
- Gradients that FSDP has left unreduced when backward ends are reduced then.

Ranks that run different units cannot be made right, and are refused before a step is taken.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private, tree
from fabric._parallel.sharded.fsdp_hooks import Unit
from fabric._parallel.sharded.optional_towers import find_towers
from fabric._precision.casting import explaining_dtype_errors

_SAME_UNITS = (
    "FSDP gathers each block from all ranks, so all must run the same blocks in the same order. Choose an "
    "auto_wrap_policy whose blocks every rank runs, such as the layer that holds the experts, or use "
    "DDPStrategy(overlap=False). If a random draw picks the blocks, make it inside `with fabric.shared_rng():`."
)
_GATHERED_IN_16_BITS = (
    "FSDP gathers weights in 16 bits, and autocast does not cover this use of one. Cast the weight where it is used, "
    "as in weight.float(), or gather all of them in fp32 with FSDPStrategy(param_dtype=torch.float32)."
)


class FSDPUnits:
    """The FSDP units of one set-up module. Under tensor parallelism alone there are none."""

    def __init__(self, module: nn.Module, comm: Communicator, check_backward: Callable[[Tensor], None]) -> None:
        """`check_backward` is called with the gradient wherever a backward pass enters a unit."""
        self._comm, self._check_backward = comm, check_backward
        self.units = [
            Unit(name or type(module).__name__, inner, comm, self._on_forward, self._on_backward)
            for name, inner in module.named_modules()
            if isinstance(inner, FSDPModule)
        ]
        self.root = self.units[0] if isinstance(module, FSDPModule) else None
        self.records = {record.sharded_param: record for unit in self.units for record in unit.records}
        """FSDP's record of each shard that it manages."""
        self.reduces = True
        """False while FSDP accumulates gradients at full size."""
        self.was_reached = False
        """Whether a backward pass has entered a unit since this was last reset."""
        self._gathers_in_16_bits = any(unit.gathers_in_16_bits for unit in self.units)
        self._hides_gathered = self._is_in_backward = False
        self._units_run: list[str] = []
        self._towers = find_towers(self.units, comm) if self.root is not None and comm.size > 1 else None

    def set_reduces(self, enabled: bool) -> None:
        """Say whether backward passes reduce gradients, or accumulate them at full size."""
        if enabled != self.reduces:
            self.reduces = enabled
            for unit in self.units:
                unit.set_reduces(enabled)

    # Which parameters the modules hold

    def _gathered_units(self) -> list[Unit]:
        return [unit for unit in self.units if unit.is_gathered()]

    def hide_gathered(self) -> None:
        """Give the modules their shards. FSDP keeps the gathered weights, so that backward need not fetch them."""
        for unit in self._gathered_units():
            unit.show_shards()
            self._hides_gathered = True

    def _show_gathered(self) -> None:
        self._hides_gathered = False
        for unit in self._gathered_units():
            unit.show_gathered()

    def reshard(self) -> None:
        """Free the gathered weights, which a change to the shards would miss."""
        self._hides_gathered = False
        for unit in self._gathered_units():
            unit.check_not_replaced()
            unit.module.reshard()

    # Forward

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the module, or one of its methods with the root's parameters gathered."""
        for unit in self.units:
            unit.check_not_replaced()
        self._units_run = []
        with self._forward_contexts():
            if self._towers is not None and self._towers.inputs_differ(args, kwargs):
                output = self._towers.call(function, args, kwargs)
            else:
                output = self.call(function, args, kwargs)
        self._check_same_units()
        return output

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`run` without its checks, which the compiler cannot trace."""
        if self.root is None or isinstance(function, nn.Module):
            return function(*args, **kwargs)
        return self.root.call_method(function, args, kwargs)

    def after_forward(self, output: Any, expects_backward: bool) -> None:
        """Called with the output of `run` or `call`."""
        if torch_private.is_inside_backward():  # an activation checkpoint has recomputed the whole model
            return
        self._is_in_backward = False
        if not expects_backward:
            self.reshard()
            return
        if self.root is not None and (tensors := _tensors_in_attributes(output, set())):
            self.root.call_method(lambda: tensors, (), {})  # FSDP looks only into containers, so show it these too
        self.hide_gathered()

    def _forward_contexts(self) -> ExitStack:
        stack = ExitStack()
        if torch.is_inference_mode_enabled() and not all(unit.has_been_gathered() for unit in self.units):
            # FSDP keeps the buffers that it makes at a unit's first forward, and could not train on inference tensors.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if self._gathers_in_16_bits:
            stack.enter_context(explaining_dtype_errors(_GATHERED_IN_16_BITS))
        return stack

    def _on_forward(self, name: str) -> None:
        """A unit is about to be gathered for a forward."""
        if self._hides_gathered:
            self.reshard()  # the shards may have changed since the last forward
        if torch_private.is_inside_backward():
            return
        self._units_run.append(name)
        if self._comm.device.type == "cpu":  # where the host waits in each all-gather, and must check first
            self._comm.check_same(name, lambda: [f"is about to run the block {name!r}"], _SAME_UNITS)

    def _check_same_units(self) -> None:
        if not self.units:
            return
        if self._comm.device.type == "cpu":
            self._comm.check_same("", lambda: ["has run its last block"], _SAME_UNITS)
            return
        lines = [f"ran the block {name!r} {count} time(s)" for name, count in Counter(self._units_run).items()]
        self._comm.check_same(self._units_run, lambda: lines, _SAME_UNITS)

    # Backward

    def _on_backward(self, gradient: Tensor) -> None:
        """A backward pass has reached a unit's output. FSDP's own hook runs next."""
        self._check_backward(gradient)
        if not self._is_in_backward:
            self._is_in_backward = self.was_reached = True
            self._show_gathered()  # an activation checkpoint may recompute with them
            torch_private.queue_after_backward(self._before_last_reductions)

    def _before_last_reductions(self) -> None:
        """Runs before FSDP's own callback, which reduces the units whose inputs need no gradient."""
        self._is_in_backward = False
        for unit in self.units:
            if unit.may_be_used_elsewhere or unit.is_gathered():
                unit.fill_unused_grads()
        if not torch_private.is_inside_autograd_node():
            self._comm.begin_waiting()
            torch_private.queue_after_backward(self._comm.timeline.end)

    def has_unreduced_grads(self) -> bool:
        """Whether the gathered parameters have gradients, which no optimizer would find there."""
        return any(map(torch_private.fsdp_unreduced_grads, self.records.values()))

    def finish_reducing(self) -> None:
        """Called after a backward pass that reduces."""
        if self.has_unreduced_grads():  # FSDP misses a reentrant checkpoint's second pass, and a loss kept aside
            for unit in self.units:
                unit.fill_unused_grads()
            torch_private.fsdp_end_backward(unit.module for unit in self.units)
        self._drop_unused_grads()

    def _drop_unused_grads(self) -> None:
        """Take back the zeros of the parameters that no rank has used."""
        shards = list(self.records)
        unused = set().union(*(unit.take_unused() for unit in self.units))
        is_used = torch.ones(len(shards), dtype=torch.uint8, device=self._comm.device)
        if unused:
            is_used.copy_(torch.tensor([shard not in unused for shard in shards], device="cpu"))
        self._comm.all_reduce_(is_used, "max")
        if unused:  # only such a rank waits for the device
            for shard, is_used_anywhere in zip(shards, is_used.tolist(), strict=True):
                if not is_used_anywhere:
                    shard.grad = None


def _tensors_in_attributes(output: Any, seen: set[int]) -> list[Tensor]:
    """The tensors with gradients in those parts of an output that are objects, such as a distribution."""
    found = []
    for _, leaf in tree.leaves(output):
        is_data = hasattr(leaf, "__dict__") and not (isinstance(leaf, Tensor | ModuleType) or callable(leaf))
        if is_data and id(leaf) not in seen:
            seen.add(id(leaf))
            found += [value for value in vars(leaf).values() if isinstance(value, Tensor) and value.grad_fn]
            found += _tensors_in_attributes([v for v in vars(leaf).values() if hasattr(v, "__dict__")], seen)
    return found
