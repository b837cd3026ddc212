"""What `from_pretrained` needs of each kind of model: the names of its tensors and files, and its configuration.

No library is imported here. A model can only be of a library's class if the program has imported that already.
"""

import argparse
import copy
import dataclasses
import json
import tempfile
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.export_folder import as_json
from fabric._core.optional import is_instance, is_transformers_model
from fabric._core.quantized import is_wrapper
from fabric._parallel.unwrap import plain_class
from fabric._quantization.find import quantized_weights
from fabric.errors import ConfigError, UsageError


@dataclasses.dataclass
class Export:
    """What is to be written to one folder."""

    stem: str
    """What the names of the files of weights begin with."""
    tensors: dict[str, Tensor]
    """They are still live, and may be DTensors."""
    configuration: dict[str, bytes]
    """The other files, by name."""
    subfolder: str | None = None
    loader_applies_adapter: bool = False
    """Whether `from_pretrained` would load an adapter that is in the same folder on top of these weights."""
    remark: str | None = None
    """A line of information for the user."""


def model_export(module: Any, weights: dict[str, Tensor], dtype: torch.dtype | None) -> Export:
    """The export of a whole model, whose state dict is `weights`."""
    packed = _packed_weight(module)
    if packed and dtype is not None:
        raise ConfigError(f"dtype={dtype} would round the scales of the quantized weight {packed!r}. Leave dtype out.")
    if is_transformers_model(module):
        _check_described(module.config, packed)
        configuration = _transformers_configuration(module, dtype or module.dtype)
        return Export("model", _without_declared_ties(module, weights), configuration, loader_applies_adapter=True)
    if is_instance(module, "diffusers.models.modeling_utils", "ModelMixin"):
        _check_described(module.config, packed)
        config = json.loads(module.to_json_string()) | {"_class_name": plain_class(module).__name__}
        return Export("diffusion_pytorch_model", weights, {"config.json": as_json(config)})
    return _other_export(module, weights)


def files_written_by(save: Callable[[str], Any]) -> dict[str, bytes]:
    """The files that a library's own code writes to a folder. It knows neither URLs nor atomic writes."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def _without_declared_ties(module: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the names that transformers ties again by itself. Any other tied weight is kept under each name."""
    declared = getattr(module, "all_tied_weights_keys", {})
    return {name: tensor for name, tensor in weights.items() if weights.get(declared.get(name, "")) is not tensor}


def _transformers_configuration(module: Any, dtype: torch.dtype) -> dict[str, bytes]:
    kind: Any = plain_class(module)
    config = copy.deepcopy(module.config)
    config.architectures = [kind.__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype

    def save(folder: str) -> None:
        if kind.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(kind.__new__(kind), folder, config)  # which copies the source of the object's class
        config.save_pretrained(folder)
        if module.can_generate():
            module.generation_config.save_pretrained(folder)

    return files_written_by(save)


def _packed_weight(module: nn.Module) -> str | None:
    """The name of a quantized weight whose scales are entries of their own in the state dict."""
    names = (prefix + one.name for prefix, one in quantized_weights(module) if not is_wrapper(one.parameter))
    return next(names, None)


def _check_described(config: Any, packed: str | None) -> None:
    """`from_pretrained` builds quantized layers only if the configuration tells it to."""
    if packed and getattr(config, "quantization_config", None) is None:
        raise UsageError(
            f"{packed!r} is quantized, but the model's configuration does not say so, and from_pretrained could not "
            "load the export. Export an adapter that was trained on this model, or use fabric.save()."
        )


def _other_export(module: nn.Module, weights: dict[str, Tensor]) -> Export:
    """A model of the user's own has its `config`, or the arguments that `PyTorchModelHubMixin` has recorded."""
    config: Any = getattr(module, "_hub_mixin_config", None) or getattr(module, "config", None)
    if config is None:
        return Export("model", weights, {})
    if callable(getattr(config, "save_pretrained", None)):
        return Export("model", weights, files_written_by(config.save_pretrained))
    try:
        return Export("model", weights, {"config.json": as_json(json.loads(json.dumps(config, default=_as_dict)))})
    except (TypeError, ValueError) as error:
        remark = f"the export has no config.json, because the model's config cannot be written as JSON: {error}"
        return Export("model", weights, {}, remark=remark)


def _as_dict(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if callable(getattr(value, "to_dict", None)):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    raise TypeError(f"it holds a {type(value).__name__}. Use a dict or a dataclass of plain values.")
