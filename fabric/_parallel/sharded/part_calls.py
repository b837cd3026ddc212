"""Calling a part of a model under FSDP: its embedding, an encoder, or the body and then the head.

FSDP gathers a unit's weights only when the unit itself is called. So each submodule with sharded weights has its call
replaced. While the unit that holds those weights is running, the replacement only passes the call on. At any other
time it makes the call a forward of that unit, which gathers the weights and prepares for the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from fabric._core.tensors import torch_private
from fabric._core.tensors.shards import is_sharded
from fabric._parallel.sharded.fsdp_hooks import Unit, call_with_units
from fabric._parallel.sharded.fsdp_units import FSDPUnits
from fabric._parallel.sharded.full_parameters import FullParameters
from fabric.plugins.precision.precision import Precision

WrapForward = Callable[[Callable[..., Any], str], Callable[..., Any]]


class PartCalls:
    """Replaces the calls of one model's submodules.

    Args:
        fsdp: The model's units, of which the model itself must be one.
        full: Says whether the weights are whole, and need no gathering.
        wrap_forward: Makes a function a forward of the model, as `GradSync.wrap_forward` does.
        precision: What the model computes in.
    """

    def __init__(self, fsdp: FSDPUnits, full: FullParameters, wrap_forward: WrapForward, precision: Precision) -> None:
        assert fsdp.root is not None
        self._root, self._full, self._wrap_forward, self._precision = fsdp.root, full, wrap_forward, precision
        self._is_in_call = False
        unit_of = {record.sharded_param: unit for unit in fsdp.units for record in unit.records}
        for name, module in list(self._root.module.named_modules())[1:]:
            units = dict.fromkeys(unit_of[parameter] for parameter in module.parameters() if parameter in unit_of)
            if units:
                inside = set(module.modules())
                owners = [unit for unit in units if unit.module not in inside]
                _Part(name, module, owners, self._root, self._call_outside_owner)

    def _call_outside_owner(self, part: "_Part", args: Any, kwargs: Any) -> Any:
        if self._full.is_open:
            if not self._full.covers_model and any(map(is_sharded, part.module.parameters())):
                self._full.check_covers_model()
            return part.plain_call(*args, **kwargs)
        if torch_private.is_inside_backward() and not part.has_run_alone:  # a checkpoint recomputes its gathered unit
            return part.plain_call(*args, **kwargs)
        if self._is_in_call or self._root.is_running:
            return self._call_gathered(part, args, kwargs)
        part.has_run_alone = self._is_in_call = True
        try:
            torch_private.fsdp_find_units_now(self._root.module)  # or the first unit to run would count as the root
            return self._call_as_forward(part, args, kwargs)
        finally:
            self._is_in_call = False

    def _call_as_forward(self, part: "_Part", args: Any, kwargs: Any) -> Any:
        """Weights that are gathered in 16 bits need autocast. The result has the dtype that it has under DDP."""
        forward, precision = self._wrap_forward(part.module, f"model.{part.name}"), self._precision
        if not precision.mixed or torch.is_autocast_enabled(precision.device_type or "cpu"):
            return forward(*args, **kwargs)
        with precision.forward_context():
            return precision.convert_output(forward(*args, **kwargs))

    def _call_gathered(self, part: "_Part", args: Any, kwargs: Any) -> Any:
        missing = [unit for unit in part.owners if not unit.is_running]
        if missing:
            part.has_run_alone = True
        if missing == [self._root]:
            # Given no inputs, FSDP reduces the root once, as backward ends, and not after each chunk of a head.
            return self._root.call_method(partial(part.plain_call, *args, **kwargs), (), {})
        return call_with_units(missing, part.plain_call, args, kwargs)


class _Part:
    """Takes over the calls of a submodule. `owners` are the units outside it that hold some of its weights."""

    def __init__(
        self, name: str, module: nn.Module, owners: list[Unit], root: Unit, call_outside_owner: Callable[..., Any]
    ) -> None:
        self.name, self.module, self.owners = name, module, owners
        self.plain_call = torch_private.replace_module_call(module, self.call)
        self.has_run_alone = False
        """Whether it was ever called outside its unit's forward, so that a checkpoint may recompute such a call."""
        self._owner = owners[-1] if owners else root
        self._call_outside_owner = call_outside_owner

    @torch_private.compiled_only_inline
    def call(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module does."""
        if torch.compiler.is_compiling() or self._owner.is_running:
            return self.plain_call(*args, **kwargs)
        return self._call_outside_owner(self, args, kwargs)
