"""The export of a peft model: its adapters alone, as `PeftModel.from_pretrained` reads them.

Only peft knows which tensors make up an adapter, and under which names. Given a sharded state dict, it would gather
them on every rank, outside fabric's checks, and fail on offloaded shards. So it is given the adapters' own small
tensors unsharded, since some methods compute with those, and a meta tensor in place of every other DTensor. The meta
tensors that it picks, such as a head that was trained in full, are gathered later, one at a time.
"""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.export_folder import ADAPTER_STEM
from fabric._checkpoint.export_formats import Export, files_written_by
from fabric._checkpoint.trained import trained_by
from fabric._core import shards
from fabric._core.optional import is_instance
from fabric._core.torch_private import without_wrapper_names
from fabric._parallel.unwrap import plain_class
from fabric.errors import UsageError

_PREFIX = "base_model.model."


def has_adapters(module: nn.Module) -> bool:
    """Whether this is a `PeftModel`, or a model into which peft has put layers, as `add_adapter` does."""
    if _is_peft_model(module):
        return True
    layers = (is_instance(inner, "peft.tuners.tuners_utils", "BaseTunerLayer") for inner in module.modules())
    return hasattr(module, "peft_config") and any(layers)


def computes_prompts(module: Any) -> bool:
    """Whether an adapter is exported by running its prompt encoder, which needs that module's weights gathered."""
    return any(config.is_prompt_learning for config in module.peft_config.values())


def with_adapters_gathered(module: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict with the adapters' own tensors unsharded, on the CPU. All ranks call this."""

    def gathered(name: str, tensor: Tensor) -> Tensor:
        is_small = _names_an_adapter(module, name) and "modules_to_save" not in name.split(".")
        return shards.full_tensor(tensor).cpu() if is_small and shards.is_sharded(tensor) else tensor

    return {name: gathered(name, tensor) for name, tensor in weights.items()}


def adapter_exports(module: Any, weights: dict[str, Tensor]) -> list[Export]:
    """An export for each adapter. As in peft, all but the one named "default" have a subfolder."""
    from peft import get_peft_model_state_dict

    if is_instance(module, "peft", "PeftMixedModel"):
        raise UsageError("peft has no format for a PeftMixedModel. Use fabric.save(), or export each adapter's model.")
    shown, behind = dict(weights), {}
    for name, tensor in weights.items():
        if shards.is_sharded(tensor):
            shown[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            behind[shown[name]] = tensor
    prefix = "" if _is_peft_model(module) else _PREFIX
    exports = []
    for adapter in module.peft_config:
        chosen = get_peft_model_state_dict(module, state_dict=dict(shown), adapter_name=adapter)
        tensors = {prefix + name: behind.get(tensor, tensor) for name, tensor in chosen.items()}
        if unknown := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise UsageError(
                f"peft computes {unknown[0]!r} from sharded weights of the base model. Get them with "
                "fabric.full_state_dict(model), and pass that to the model's own save_pretrained() on rank 0."
            )
        subfolder = None if adapter == "default" else adapter
        exports.append(Export(ADAPTER_STEM, tensors, _configuration(module, adapter), subfolder))
    return exports


def trained_base_weights(
    module: Any, weights: dict[str, Tensor], exports: list[Export], optimizers: Collection[Optimizer]
) -> list[str]:
    """The names of base weights that were unfrozen by hand, which peft does not count as part of any adapter."""
    trained = trained_by(optimizers).intersection(module.parameters())
    if not trained:  # its optimizer was not set up, or is gone
        trained = {parameter for parameter in module.parameters() if parameter.requires_grad}
    exported = {id(tensor) for export in exports for tensor in export.tensors.values()}
    names = [without_wrapper_names(name) for name, parameter in module.named_parameters() if parameter in trained]
    in_base = [name for name in names if name in weights and not _names_an_adapter(module, name)]
    return [name for name in in_base if id(weights[name]) not in exported]


def _is_peft_model(module: nn.Module) -> bool:
    return is_instance(module, "peft", "PeftModel")


def _names_an_adapter(module: Any, key: str) -> bool:
    return not module.peft_config.keys().isdisjoint(key.split("."))


def _configuration(module: Any, adapter: str) -> dict[str, bytes]:
    config = copy.deepcopy(module.peft_config[adapter])
    base = module.get_base_model() if _is_peft_model(module) else module
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    auto_mapping = None
    if config.task_type is None:  # `AutoPeftModel` then needs to be told the base's class
        kind = plain_class(base)
        auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return files_written_by(lambda folder: config.save_pretrained(folder, auto_mapping_dict=auto_mapping))
