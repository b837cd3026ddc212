"""What set-up does to a model's quantized layers, so that they train, save and load like any other."""

from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import quantized
from fabric._core.tensors.torch_private import parameter_slots
from fabric._quantization.bitsandbytes_weights import BitsandbytesWeight
from fabric._quantization.find import quantized_weights
from fabric._quantization.loading import load_state_dict_hook
from fabric._quantization.sharded_weight import ShardedWeight
from fabric._quantization.weight import UnshardedWeight
from fabric.errors import ConfigError, UsageError

_PREPARED = "_fabric_prepared"
_OLDEST_TORCH_FOR_FSDP = "2.13"
_REPLICATE = "Use strategy='ddp' or 'ddp_sharded'"


def prepare_layers(module: nn.Module, device: torch.device, move: bool) -> None:
    """Quantize bitsandbytes' weights on `device`, one at a time, and hook its layers. With `move` they stay there."""
    for name, layer in module.named_modules():
        if quantized.is_bitsandbytes(layer, "Linear4bit", "Linear8bitLt") and _PREPARED not in vars(layer):
            _prepare_linear(name, layer)
    for _, weight in quantized_weights(module):
        if isinstance(weight, BitsandbytesWeight):
            weight.pack(device, keep_there=move)


def _prepare_linear(name: str, layer: Any) -> None:
    if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
        raise ConfigError(
            f"bitsandbytes has repacked {name!r} for inference on this CPU, which rounds its scales and stops its "
            "gradients. Set the model up before its first forward in eval mode."
        )
    layer.support_avx512bf16_for_cpu = False  # or the first evaluation would do that, in the middle of a run
    layer.register_forward_pre_hook(_before_forward, with_kwargs=True)
    layer.register_forward_hook(_after_forward, always_call=True)
    layer.register_load_state_dict_pre_hook(load_state_dict_hook)
    vars(layer)[_PREPARED] = True


def _before_forward(layer: Any, args: Any, kwargs: Any) -> None:
    inputs = (*args, *kwargs.values())[0]
    if not inputs.is_floating_point():
        raise UsageError(
            f"The quantized layer {layer} was given an input of {inputs.dtype}. Its model probably casts inputs to "
            "`weight.dtype`, which is now that of the packed values. Leave the layer unquantized, as with "
            "BitsandbytesPrecision's ignore_modules."
        )
    # bitsandbytes would change the dtype of the bias itself, behind the optimizer and FSDP. Show it a cast instead.
    dtype = getattr(layer, "compute_dtype", None) or inputs.dtype
    if layer.bias is not None and layer.bias.dtype != dtype:
        vars(layer)["bias"] = layer.bias.to(dtype)
    # A weight that is trained in 8 bits has a quantized copy, which would otherwise outlive a step or a load.
    if getattr(layer.weight, "has_fp16_weights", False):
        layer.state.reset_grads()
        if not torch.is_grad_enabled():  # it would prepare for a gradient all the same, with a kernel that CPUs lack
            vars(layer)["weight"] = type(layer.weight)(layer.weight.data, requires_grad=False, has_fp16_weights=True)


def _after_forward(layer: nn.Module, args: Any, output: Any) -> None:
    for name in ("weight", "bias"):
        vars(layer).pop(name, None)


def hidden_scales(module: nn.Module) -> list[Tensor]:
    """The scales that are in no parameter or buffer, and must be broadcast with them."""
    weights = [weight for _, weight in quantized_weights(module) if isinstance(weight, UnshardedWeight)]
    return [scales for weight in weights for scales in weight.scales()]


def move_hidden_scales(module: nn.Module) -> None:
    """Bring those scales to where their weights have moved."""
    for _, weight in quantized_weights(module):
        if isinstance(weight, UnshardedWeight):
            weight.follow_parameter()


def split_for_fsdp(module: nn.Module, device: torch.device) -> None:
    """Turn each quantized weight into plain parameters that `fully_shard` can take, or raise if it cannot be."""
    for name, parameter in module.named_parameters():
        if quantized.is_bitsandbytes(parameter, "Int8Params") and not quantized.is_quantized(parameter):
            raise ConfigError(
                f"FSDP cannot shard {name!r}, which bitsandbytes trains in 8 bits. {_REPLICATE}, or freeze it with "
                "has_fp16_weights=False (in BitsandbytesPrecision, mode='int8')."
            )
    found = [(prefix, weight) for prefix, weight in quantized_weights(module) if isinstance(weight, UnshardedWeight)]
    if not found:
        return
    owners = [id(parameter) for layer in module.modules() for parameter in parameter_slots(layer).values()]
    for prefix, weight in found:
        if reason := _why_not_shardable(weight, is_tied=owners.count(id(weight.parameter)) > 1):
            raise ConfigError(f"FSDP cannot shard the quantized {prefix + weight.name!r}: {reason}. {_REPLICATE}.")
    for _, weight in found:
        ShardedWeight(weight, device)
        if _PREPARED not in vars(weight.layer):
            weight.layer.register_load_state_dict_pre_hook(load_state_dict_hook)
            vars(weight.layer)[_PREPARED] = True


def _why_not_shardable(weight: UnshardedWeight, is_tied: bool) -> str | None:
    if torch.__version__ < _OLDEST_TORCH_FOR_FSDP:
        return f"that needs torch {_OLDEST_TORCH_FOR_FSDP} or later, and this is {torch.__version__}"
    if weight.parameter.requires_grad:
        return "it requires a gradient, and only frozen ones are sharded"
    if is_tied:
        return "it is tied to another layer's"
    if isinstance(weight, BitsandbytesWeight) and _PREPARED not in vars(weight.layer):
        return f"it belongs to a {type(weight.layer).__name__}, and only linear layers of bitsandbytes are sharded"
    if any(map(quantized.is_wrapper, weight.parts().values())):
        return "it wraps another tensor subclass"
    return None


def check_after_parallelize(module: nn.Module) -> None:
    """Raise if a `parallelize_fn` has sharded a weight of bitsandbytes, which leaves its scales behind."""
    for name, layer in module.named_modules():
        if not quantized.is_bitsandbytes(layer, "Linear4bit", "Linear8bitLt"):
            continue
        has_own_class = quantized.is_bitsandbytes(parameter_slots(layer)["weight"], "Params4bit", "Int8Params")
        if not has_own_class and not any(quantized_weights(layer)):
            raise ConfigError(
                f"The quantized layer {name!r} has been sharded without its scales. Leave it out of your tensor-"
                "parallel plan and fully_shard calls, or use strategy='fsdp', which shards both."
            )
