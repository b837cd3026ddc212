"""Refusing pretrained weights whose keys and shapes fit a model, but which would make another model than was saved.

They are called before anything is changed.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.lazy_tensor import LazyTensor, is_tensor
from fabric._core import torch_private
from fabric.errors import CheckpointError

_COMPARED_ELEMENTS = 2**14
_METHODS_THAT_IGNORE_THE_BASE = (
    *("LORA", "ADALORA", "LOHA", "LOKR", "VERA", "IA3", "OFT", "BOFT", "FOURIERFT"),
    *("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"),
)
"""Values of peft's `peft_type`. The list is of the safe ones, since peft keeps adding methods, and many are not."""
_SAFE_VALUES: dict[str, tuple[Any, ...]] = {
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),
    "prompt_tuning_init": ("RANDOM",),
}
_UNSAFE_OPTIONS = ("use_dora", "trainable_token_indices", "layer_replication", "kasa_config")


def check_adapters_ignore_the_base(module: nn.Module) -> None:
    """Some adapters start from values that are computed from the base's weights, which a load would leave stale."""
    for config in (getattr(module, "peft_config", None) or {}).values():
        if setting := _setting_that_uses_the_base(config):
            raise CheckpointError(
                f"With {setting} the adapter may have been initialised from the weights that this load would replace. "
                "Call fabric.load_raw() on the base model first, then get_peft_model(), then fabric.setup()."
            )


def _setting_that_uses_the_base(config: Any) -> str | None:
    if config.peft_type not in _METHODS_THAT_IGNORE_THE_BASE:
        return type(config).__name__
    names = [name for name in _UNSAFE_OPTIONS if getattr(config, name, None)]
    names += [name for name, safe in _SAFE_VALUES.items() if getattr(config, name, safe[0]) not in safe]
    return f"{names[0]}={getattr(config, names[0])!r}" if names else None


def check_prompt_is_not_computed(encoder: nn.Module) -> None:
    """Of a prompt encoder, peft saves only the output. That is a weight only if the encoder is a bare embedding."""
    if others := [name for name, _ in encoder.named_parameters() if name != "embedding.weight"]:
        raise CheckpointError(
            "The adapter's file holds the prompt that its encoder has computed, and not the encoder's weights, such "
            f"as {others[0]!r}. Load it with PeftModel.from_pretrained(). To go on training, use fabric.resume()."
        )


def check_ties(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Two weights that differ in the file cannot both be loaded into one tensor.

    torch's `load_state_dict` keeps the last, and so loses the other. transformers' `from_pretrained` would untie them,
    and published models such as Flan-T5 rely on that.
    """
    first_keys: dict[int, str] = {}
    for key, tensor in live.items():
        if key not in saved or not isinstance(tensor, Tensor):
            continue
        first = first_keys.setdefault(id(tensor), key)
        if _differ(saved[first], saved[key]):
            raise CheckpointError(
                f"The model ties {key!r} to {first!r}, but they have different values in the file. Untie them before "
                "loading and before set-up, as in `layer.weight = torch.nn.Parameter(layer.weight.clone())`, or leave "
                "one of them out with load_raw's `rename`."
            )


def _differ(first: Any, second: Any) -> bool:
    """Compares a few rows from the middle, so that no rank has to read both tensors."""
    if first is second or not (_is_dense(first) and _is_dense(second)) or first.shape != second.shape:
        return False
    index: Any = ...
    if first.shape.numel() > _COMPARED_ELEMENTS:
        length, *row_shape = first.shape
        count = math.ceil(_COMPARED_ELEMENTS / math.prod(row_shape))
        start = (length - count) // 2
        index = (slice(start, start + count), *(slice(0, size) for size in row_shape))
    dtype = torch.complex128 if first.dtype.is_complex else torch.float64
    return not torch.allclose(first[index].to(dtype), second[index].to(dtype), rtol=0, atol=0, equal_nan=True)


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        return isinstance(value, LazyTensor)
    return value.layout == torch.strided and not value.is_quantized and not value.is_meta


def check_scales_are_used(
    saved: Mapping[Any, Any], live: Mapping[str, Any], unused: Collection[Any], module: nn.Module
) -> None:
    """Weights in float8 or int8 have the shapes of the original ones, so with `strict=False` they would be cast."""
    scales = [key for key in unused if "scale" in str(key).rpartition(".")[2]]
    if not scales or _has_own_loading_code(module):  # which may dequantize them
        return
    for key, tensor in live.items():
        value: Any = saved.get(key)
        if not (is_tensor(value) and is_tensor(tensor)) or torch.bool in (value.dtype, tensor.dtype):
            continue
        if value.dtype.itemsize == 1 and value.dtype != tensor.dtype:
            raise CheckpointError(
                f"{key!r} is quantized to {value.dtype} in the file, and the model has no place for scales such as "
                f"{scales[0]!r}. Load the unquantized weights, or build the model with its library's from_pretrained()."
            )


def _has_own_loading_code(module: nn.Module) -> bool:
    codes = (code for inner in module.modules() for code in torch_private.loading_code(inner))
    return not all(str(getattr(code, "__module__", "")).startswith(("torch.", "fabric.")) for code in codes)
