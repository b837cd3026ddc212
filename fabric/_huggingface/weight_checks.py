"""Refusing pretrained weights whose keys and shapes fit a model, but which would make another model than was saved.

They are called before anything is changed.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._core.tensors import torch_private
from fabric.errors import CheckpointError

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
_WITHOUT_EFFECT = re.compile(
    r"inference_mode|base_model_name_or_path|revision|auto_mapping|peft_version|task_type|runtime_config"
    r"|target_modules|exclude_modules|modules_to_save|layers_to_transform|layers_pattern|fan_in_fan_out"
    r"|.*dropout.*|.*init.*|tokenizer_.*|eva_config|tfinal|deltaT|beta\d|total_step|orth_reg_weight"
)
"""Settings of an adapter that say where it came from or how it is trained, or that its keys show anyway."""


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


def check_adapter_settings(saved: dict[str, Any], config: Any, file: str) -> None:
    """An adapter's effect depends on settings that its weights do not show, such as `lora_alpha`."""
    from peft import PeftConfig

    theirs, ours = _settings_with_effect(PeftConfig.from_peft_type(**saved)), _settings_with_effect(config)
    if names := [name for name in ours if theirs.get(name) != ours[name]]:
        shown = ["peft_type"] if "peft_type" in names else names
        there, here = (", ".join(f"{name}={values.get(name)!r}" for name in shown) for values in (theirs, ours))
        raise CheckpointError(
            f"{file} has {there}, but the model's adapter has {here}, so it would compute something else. Build it "
            "with the configuration that peft.PeftConfig.from_pretrained(folder) gives, and inference_mode=False."
        )


def _settings_with_effect(config: Any) -> dict[str, Any]:
    settings = {name: value for name, value in config.to_dict().items() if not _WITHOUT_EFFECT.fullmatch(name)}
    for name in ("init_lora_weights", "init_weights"):  # PiSSA and its kin also change the base's weights
        start = getattr(config, name, True)
        settings[name] = True if start in _SAFE_VALUES["init_lora_weights"] else start
    return json.loads(json.dumps(settings, default=sorted))


def check_prompt_is_not_computed(encoder: nn.Module) -> None:
    """Of a prompt encoder, peft saves only the output. That is a weight only if the encoder is a bare embedding."""
    if others := [name for name, _ in encoder.named_parameters() if name != "embedding.weight"]:
        raise CheckpointError(
            "The adapter's file holds the prompt that its encoder has computed, and not the encoder's weights, such "
            f"as {others[0]!r}. Load it with PeftModel.from_pretrained(). To go on training, use fabric.resume()."
        )


def check_scales_are_used(
    saved: Mapping[Any, Any], live: Mapping[str, Any], unused: Collection[Any], module: nn.Module
) -> None:
    """Weights in float8 or int8 have the shapes of the original ones, so with `strict=False` they would be cast."""
    scales = [key for key in unused if "scale" in str(key).rpartition(".")[2]]
    if not scales or any(map(has_own_loading_code, module.modules())):  # which may dequantize them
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


def has_own_loading_code(module: nn.Module) -> bool:
    """Whether this very module overrides or hooks its loading, with code that is neither torch's nor fabric's."""
    codes = torch_private.loading_code(module)
    return not all(str(getattr(code, "__module__", "")).startswith(("torch.", "fabric.")) for code in codes)
