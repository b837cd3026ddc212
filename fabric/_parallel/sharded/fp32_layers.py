"""Running a layer in fp32 although FSDP gathers its weights in 16 bits.

FSDP gathers all of a block in one dtype. Autocast reconciles that with fp32 inputs only in the operators that it knows.
These layers would fail, and so see fp32 casts of their weights for the length of a call:

- One with running statistics, such as batch norm. The statistics are buffers, which stay in fp32.
- One that autocast leaves alone, when its input is fp32: a normalization layer, any other whose weights are all
  vectors, or an `EmbeddingBag`.
- Any layer whose input is fp32 while autocast is off, as for the router of a mixture of experts.

The weights were rounded when they were gathered. A unit of its own for each such layer would avoid that, but at the
price of three more collectives a layer in each step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fabric._core.tensors.torch_private import buffer_slots, hook_dicts, parameter_slots
from fabric._precision.weight_dtypes import HALF_DTYPES

_LEFT_ALONE_BY_AUTOCAST = (nn.LayerNorm, nn.RMSNorm, nn.EmbeddingBag)
_HOOK_ID = -1  # which torch gives to no hook


def add_hooks(unit: nn.Module) -> None:
    """Hook the unit, and each of its layers, if it computes with floating-point weights of its own."""
    for layer in _own_modules(unit):
        weights = dict(layer.named_parameters(recurse=False))
        if not weights or not all(weight.is_floating_point() for weight in weights.values()):
            continue
        # A block may be recomputed without its hooks, by an activation checkpoint, and must give the same dtypes then.
        if "running_mean" in buffer_slots(layer) or next(layer.children(), None) is None:
            has_matrix = any(weight.dim() > 1 for weight in weights.values())
            casts = _WeightCasts(has_matrix and not isinstance(layer, _LEFT_ALONE_BY_AUTOCAST))
            before = layer.register_forward_pre_hook(casts.before_forward, with_kwargs=True)
            # The unit's must come before the hook in which FSDP frees the weights.
            after = layer.register_forward_hook(casts.after_forward, prepend=layer is unit, always_call=True)
            if layer is not unit:
                _renumber_hooks(layer, (before.id, after.id))


def _renumber_hooks(layer: nn.Module, ids: tuple[int, int]) -> None:
    """Give a layer's last hooks the same id in all layers.

    The compiler guards on those ids. It would compile each block anew, and run all but the first eight uncompiled.
    """
    for hooks in hook_dicts(layer).values():
        for own_id in hooks.keys() & ids:
            hooks[_HOOK_ID] = hooks.pop(own_id)


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """The module, and those of its descendants that belong to no unit inside it."""
    yield module
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _own_modules(child)


class _WeightCasts:
    """The hooks of one layer, which put casts in the place of its parameters, as `functional_call` would."""

    def __init__(self, is_autocast: bool) -> None:
        """`is_autocast` says that autocast casts this layer's inputs and weights itself, while it is on."""
        self._is_autocast = is_autocast
        self._gathered: dict[str, Any] = {}

    def before_forward(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._needs_fp32(layer, (*args, *kwargs.values())):
            slots: dict[str, Any] = parameter_slots(layer)
            for name, weight in list(slots.items()):
                if weight is not None and weight.dtype in HALF_DTYPES:
                    self._gathered[name], slots[name] = weight, weight.float()

    def after_forward(self, layer: nn.Module, args: Any, output: Any) -> None:
        for name in list(self._gathered):
            parameter_slots(layer)[name] = self._gathered.pop(name)

    def _needs_fp32(self, layer: nn.Module, arguments: tuple[Any, ...]) -> bool:
        if (statistics := buffer_slots(layer).get("running_mean")) is not None:
            return statistics.dtype == torch.float32
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.is_floating_point():
                is_fp32 = argument.dtype == torch.float32
                return is_fp32 and not (self._is_autocast and torch.is_autocast_enabled(argument.device.type))
        return False
