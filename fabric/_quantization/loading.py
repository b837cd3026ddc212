"""Loading quantized weights, which `load_state_dict` alone refuses or, worse, loads without their scales.

A state dict may hold a weight in three forms, and each loads under every strategy: its parts, each under its own key;
one tensor of torchao's class; or floating-point values, which are quantized as they are loaded. Whatever `strict` says,
a weight is loaded entirely or not at all.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import quantized, shards
from fabric._quantization.bitsandbytes_weights import LAYOUT_KEY, BitsandbytesWeight
from fabric._quantization.find import own_weights, quantized_weights
from fabric._quantization.sharded_weight import ShardedWeight, sharded_weights
from fabric._quantization.torchao_weights import TorchAOWeight
from fabric._quantization.weight import QuantizedWeight
from fabric.errors import CheckpointError

_SAME_FORMAT = "Quantize the model as it was when it was saved, or load its floating-point weights."


class QuantizedLoad:
    """The constructor raises if the saved weights do not fit, and reads none. `apply` loads them one at a time."""

    def __init__(self, module: nn.Module, saved: Mapping[str, Any]) -> None:
        """`saved` has the module's keys. Its values are tensors, or are read when they are indexed."""
        self.keys: set[str] = set()
        """The keys, of `saved` and of the module's state dict, that this load takes care of."""
        self.parameter_names: set[str] = set()
        """The parameters of sharded weights, which torch reports as missing when it loads the other keys."""
        self._writes: list[Callable[[], None]] = []
        for prefix, weight in quantized_weights(module, remove_duplicate=False):
            if isinstance(weight, ShardedWeight):
                self.parameter_names |= {prefix + name for name in weight.parameters()}
            if write := _plan(weight, saved, prefix):
                self._writes.append(write)
                self.keys |= _keys(weight, prefix)
        for key in saved.keys() - self.keys:
            # Values in 8 bits have the shape of the floating-point weight, into which torch would copy them.
            if str(key).rpartition(".")[2] == "SCB" and _has_float_weight(module, key.rpartition(".")[0]):
                raise CheckpointError(f"{key!r} holds the scales of a layer that is not quantized here. {_SAME_FORMAT}")

    def apply(self) -> None:
        """Load the weights."""
        with torch.no_grad():
            for write in self._writes:
                write()


def load_state_dict_hook(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Loads the layer's quantized weights, and leaves torch entries that it accepts and that change nothing."""
    if sharded_weights(layer):
        layer.state_dict()  # for FSDP's hook, which puts the shards back if the layer is gathered
    for weight in own_weights(layer):
        if write := _plan(weight, state_dict, prefix):
            with torch.no_grad():
                write()
            for key in _keys(weight, prefix):
                state_dict.pop(key, None)
            live = weight.parameters() if isinstance(weight, ShardedWeight) else {weight.name: weight.parameter}
            state_dict.update({prefix + name: parameter for name, parameter in live.items()})


def _keys(weight: QuantizedWeight, prefix: str) -> set[str]:
    return {prefix + key for key in (weight.name, *weight.parts())}


def _has_float_weight(module: nn.Module, path: str) -> bool:
    weight = getattr(dict(module.named_modules()).get(path), "weight", None)
    return isinstance(weight, Tensor) and weight.is_floating_point()


def _plan(weight: QuantizedWeight, saved: Mapping[str, Any], prefix: str) -> Callable[[], None] | None:
    """A function that loads the weight. None if `saved` has nothing of it, or nothing that torch needs help with."""
    parts, full_name = weight.parts(), prefix + weight.name
    found = {key: saved[prefix + key] for key in parts if prefix + key in saved}
    entry: Any = saved.get(full_name)
    if quantized.is_wrapper(entry):
        original = weight.original if isinstance(weight, ShardedWeight) else weight
        if not isinstance(original, TorchAOWeight) or type(entry) is not original.kind or entry.shape != weight.shape:
            raise CheckpointError(
                f"{full_name!r} was saved as a {type(entry).__name__} of shape {list(entry.shape)}, and is of another "
                f"format or shape here. {_SAME_FORMAT}"
            )
        found = original.parts_of(entry)
    elif found.keys() <= {weight.name} and _is_unquantized(entry, weight.shape, parts.get(weight.name)):
        return _plan_quantizing(weight, entry, full_name)
    if not found and entry is None:
        return None
    if LAYOUT_KEY in parts:  # which a hook of bitsandbytes' checks and removes, and older files lack
        found.setdefault(LAYOUT_KEY, parts[LAYOUT_KEY])
    if found.keys() != parts.keys():
        raise CheckpointError(
            f"The quantized weight {full_name!r} has the parts {list(parts)} here, but {list(found)} there. It loads "
            f"only with all of its scales, even with strict=False. {_SAME_FORMAT}"
        )
    if reason := weight.misfit(parts, found):
        raise CheckpointError(f"The quantized weight {full_name!r} does not fit: {reason}. {_SAME_FORMAT}")
    if isinstance(weight, ShardedWeight):  # which reads only this rank's shards
        return partial(weight.write, found)
    return lambda: weight.write({key: _read(part) for key, part in found.items()})


def _is_unquantized(entry: Any, shape: torch.Size, packed: Tensor | None) -> bool:
    if entry is None or not entry.dtype.is_floating_point:
        return False
    # Packed values have a floating-point dtype too, if bitsandbytes was given that as `quant_storage`.
    return packed is None or entry.shape == shape or entry.shape != packed.shape


def _plan_quantizing(weight: QuantizedWeight, values: Any, full_name: str) -> Callable[[], None] | None:
    if isinstance(weight, BitsandbytesWeight) and not weight.is_packed:
        return None
    if values.shape != weight.shape:
        raise CheckpointError(f"{full_name!r} was saved with shape {list(values.shape)}, not {list(weight.shape)}.")
    if not weight.can_quantize():
        raise CheckpointError(
            f"{full_name!r} was saved in {values.dtype}, and fabric cannot convert that to its quantized format here. "
            "Load the weights first, and quantize the model afterwards."
        )

    def write() -> None:
        device = "cpu" if weight.parameter.is_meta else shards.to_local(weight.parameter).device
        weight.write(weight.quantize(_read(values).to(device)))

    return write


def _read(values: Any) -> Tensor:
    return shards.full_tensor(values).detach() if isinstance(values, Tensor) else values[...]
