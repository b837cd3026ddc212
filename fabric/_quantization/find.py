"""Finding the quantized weights of a model."""

from collections.abc import Iterator

from torch import nn

from fabric._core.tensors import quantized
from fabric._core.tensors.torch_private import parameter_slots
from fabric._quantization.bitsandbytes_weights import EightBitWeight, FourBitWeight
from fabric._quantization.sharded_weight import sharded_weights
from fabric._quantization.torchao_weights import TorchAOWeight
from fabric._quantization.weight import QuantizedWeight


def quantized_weights(module: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, QuantizedWeight]]:
    """Each quantized weight, with the prefix that its layer has in the module's state dict."""
    for path, layer in module.named_modules(remove_duplicate=remove_duplicate):
        for weight in own_weights(layer):
            yield f"{path}." if path else "", weight


def own_weights(layer: nn.Module) -> list[QuantizedWeight]:
    """The quantized weights of the layer itself, without those of its children."""
    found: list[QuantizedWeight] = list(sharded_weights(layer).values())
    for name, parameter in parameter_slots(layer).items():
        if not quantized.is_quantized(parameter):
            continue
        if quantized.is_wrapper(parameter):
            found.append(TorchAOWeight(layer, name))
        elif quantized.is_bitsandbytes(parameter, "Params4bit"):
            found.append(FourBitWeight(layer, name))
        else:
            found.append(EightBitWeight(layer, name))
    return found


def weight_keys(module: nn.Module) -> dict[str, str]:
    """For each key of the module's state dict that may hold a part of a quantized weight, the name of that weight."""
    return {
        prefix + key: prefix + weight.name
        for prefix, weight in quantized_weights(module, remove_duplicate=False)
        for key in (weight.name, *weight.parts())
    }
