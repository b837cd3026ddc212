"""Recognizing quantized tensors, and handling those that wrap plain ones. No quantization library is imported here."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fabric._core.tensors import torch_private
from fabric._core.tensors.shards import is_sharded

SHARDED_WEIGHTS = "_fabric_sharded_weights"
"""The attribute of a layer whose quantized weights were split into plain parameters for FSDP."""


def is_bitsandbytes(tensor: Any, *class_names: str) -> bool:
    """Whether this is an instance of one of the named classes of `bitsandbytes.nn`."""
    library = sys.modules.get("bitsandbytes.nn")
    return library is not None and isinstance(tensor, tuple(getattr(library, name) for name in class_names))


def is_wrapper(tensor: Any) -> bool:
    """Whether this is a tensor subclass, other than DTensor, that keeps its values in plain tensors."""
    return isinstance(tensor, Tensor) and torch_private.has_inner_tensors(tensor) and not is_sharded(tensor)


def is_quantized_wrapper(tensor: Any) -> bool:
    """Whether this is such a subclass with values of few bits, as torchao's weights and optimizer states are."""
    if not is_wrapper(tensor):
        return False
    return any(not t.is_floating_point() or t.element_size() == 1 for t in torch_private.inner_tensors(tensor))


def is_quantized(tensor: Any) -> bool:
    """Whether a tensor's values mean nothing without its scales, or will once bitsandbytes has packed them."""
    if is_bitsandbytes(tensor, "Int8Params"):
        return not tensor.has_fp16_weights
    return is_bitsandbytes(tensor, "Params4bit") or is_quantized_wrapper(tensor)


def has_quantized_layers(module: nn.Module) -> bool:
    """Whether `fabric._quantization` has anything to do for this module, before FSDP has sharded it or after."""
    return any(
        SHARDED_WEIGHTS in vars(layer)
        or is_bitsandbytes(layer, "Linear4bit", "Linear8bitLt")
        or any(type(p) is not nn.Parameter and is_quantized(p) for p in torch_private.parameter_slots(layer).values())
        for layer in module.modules()
    )


def is_low_bit_optimizer(optimizer: Any) -> bool:
    """Whether this optimizer's class, or a base of it, is bitsandbytes' or torchao's."""
    return any(base.__module__.startswith(("bitsandbytes.", "torchao.")) for base in type(optimizer).__mro__)


def map_inner(function: Callable[[Tensor], Tensor], wrapper: Tensor) -> Tensor:
    """A wrapper around `function` of each inner tensor. A wrapper's own `to` and `clone` may alias or requantize."""
    inner, context = torch_private.unwrap_subclass(wrapper)
    mapped = {name: function(tensor) for name, tensor in inner.items()}
    result = torch_private.wrap_subclass(type(wrapper), mapped, context, wrapper.shape)
    return nn.Parameter(result, wrapper.requires_grad) if isinstance(wrapper, nn.Parameter) else result
