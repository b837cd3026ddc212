"""The export of a model with adapters: those alone, as `PeftModel.from_pretrained` and diffusers' pipelines read them.

Only peft knows which tensors make up an adapter, and under which names. Given a sharded state dict, it would gather
them on every rank, outside fabric's checks, and fail on offloaded shards. So it is given the adapters' own small
tensors unsharded, since some methods compute with those, and a meta tensor in place of every other DTensor. The meta
tensors that it picks, such as a head that was trained in full, are gathered later, one at a time.
"""

import copy
import json
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.state.trained import trained_by
from fabric._core.config.optional import is_instance
from fabric._core.tensors import shards
from fabric._core.tensors.torch_private import without_wrapper_names
from fabric._huggingface.export_formats import Export, files_written_by, is_diffusers_model
from fabric._huggingface.plain_copy import plain_copy
from fabric._huggingface.weight_files import ADAPTER_STEM
from fabric.errors import UsageError


def has_adapters(module: nn.Module) -> bool:
    """Whether this is a `PeftModel`, or a model into which peft has put layers, as `add_adapter` does."""
    if _is_peft_model(module):
        return True
    layers = (is_instance(inner, "peft.tuners.tuners_utils", "BaseTunerLayer") for inner in module.modules())
    return hasattr(module, "peft_config") and any(layers)


def prefix_in_file(module: nn.Module) -> str:
    """What a model's keys lack of those in an adapter's file, which are always a `PeftModel`'s."""
    return "" if _is_peft_model(module) else "base_model.model."


def with_adapters_gathered(module: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict with the adapters' own tensors unsharded, on the CPU. All ranks call this."""

    def gathered(name: str, tensor: Tensor) -> Tensor:
        is_small = _names_an_adapter(module, name) and "modules_to_save" not in name.split(".")
        return shards.full_tensor(tensor).cpu() if is_small and shards.is_sharded(tensor) else tensor

    return {name: gathered(name, tensor) for name, tensor in weights.items()}


def trained_in_base(module: Any, weights: dict[str, Tensor], optimizers: Collection[Optimizer]) -> list[str]:
    """The keys of the base that training changes: parameters that were unfrozen by hand, and running statistics."""
    trained = trained_by(optimizers).intersection(module.parameters())
    if not trained:  # its optimizer was not set up, or is gone
        trained = {parameter for parameter in module.parameters() if parameter.requires_grad}
    names = [name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter in trained]
    for path, layer in module.named_modules():
        if getattr(layer, "track_running_stats", False) is True:
            names += [name for name, _ in layer.named_buffers(path, recurse=False)]
    keys = map(without_wrapper_names, names)
    return [key for key in keys if key in weights and not _names_an_adapter(module, key)]


def adapter_exports(module: Any, weights: dict[str, Tensor], trained: list[str]) -> list[Export]:
    """An export for each adapter. As in peft, all but the one named "default" have a subfolder.

    peft would leave out the base's `trained` keys, but it loads them from an adapter's file, as it does biases.
    """
    from peft import get_peft_model_state_dict

    if is_instance(module, "peft", "PeftMixedModel"):
        raise UsageError("peft has no format for a PeftMixedModel. Export a model with each of its adapters.")
    shown, behind = dict(weights), {}
    for name, tensor in weights.items():
        if shards.is_sharded(tensor):
            shown[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            behind[shown[name]] = tensor
    plain, exports = plain_copy(module, shown), []
    for adapter, config in module.peft_config.items():
        with torch.no_grad():  # a prompt's encoder is run
            chosen = get_peft_model_state_dict(plain, state_dict=dict(shown), adapter_name=adapter)
        if not chosen:
            raise UsageError(
                f"peft finds no weights of the adapter {adapter!r}. If it was deleted or merged, unload it."
            )
        tensors = {name: behind.get(tensor, tensor) for name, tensor in chosen.items()}
        if unknown := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise UsageError(
                f"peft computes {unknown[0]!r} from sharded weights of the base model. Get them with "
                "fabric.full_state_dict(model), and pass that to the model's own save_pretrained() on rank 0."
            )
        tensors |= {key: weights[key] for key in trained}
        config, subfolder = _config_to_save(config, plain), "" if adapter == "default" else adapter
        named = {prefix_in_file(module) + name: tensor for name, tensor in tensors.items()}
        exports.append(
            Export.of(ADAPTER_STEM, named, _configuration(config, plain), subfolder=subfolder, has_index=False)
        )
        if is_diffusers_model(module) and config.peft_type in ("LORA", "LOKR"):
            exports.append(_diffusers_export(plain, tensors, config, subfolder))
    return exports


def _diffusers_export(plain: Any, tensors: dict[str, Tensor], config: Any, subfolder: str) -> Export:
    """The file of a pipeline's `save_lora_weights`. Its keys and settings begin with the pipeline's component."""
    component = "unet" if "UNet" in "".join(kind.__name__ for kind in type(plain).__mro__) else "transformer"
    settings = {f"{component}.{name}": value for name, value in config.to_dict().items()}
    named = {f"{component}.{name}": tensor for name, tensor in tensors.items()}
    metadata = {"lora_adapter_metadata": json.dumps(settings, default=sorted)}
    return Export.of("pytorch_lora_weights", named, {}, subfolder=subfolder, has_index=False, metadata=metadata)


def _config_to_save(config: Any, plain: Any) -> Any:
    config = copy.deepcopy(config)
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(_base(plain), "name_or_path", None) or None
    )
    if isinstance(getattr(config, "target_modules", None), set):  # "all-linear" is expanded to the layers' full names
        config.target_modules = sorted(map(without_wrapper_names, config.target_modules))
    return config


def _configuration(config: Any, plain: Any) -> dict[str, bytes]:
    config, auto_mapping = copy.copy(config), None
    config.inference_mode = True
    if config.task_type is None:  # `AutoPeftModel` then needs to be told the base's class
        kind = type(_base(plain))
        auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return files_written_by(lambda folder: config.save_pretrained(folder, auto_mapping_dict=auto_mapping))


def _base(module: Any) -> nn.Module:
    return module.get_base_model() if _is_peft_model(module) else module


def _is_peft_model(module: nn.Module) -> bool:
    return is_instance(module, "peft", "PeftModel")


def _names_an_adapter(module: Any, key: str) -> bool:
    return not module.peft_config.keys().isdisjoint(key.split("."))
