"""What each kind of model needs in its folder: the names of its tensors and files, and its configuration.

The model's own library decides these wherever it can. No library is imported here: a model can only be of a library's
class if the program has imported that already.
"""

import argparse
import copy
import dataclasses
import inspect
import json
import re
import tempfile
import types
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.format import safetensors_file
from fabric._checkpoint.format.safetensors_writer import outline_of
from fabric._core.config.optional import is_instance, is_transformers_model
from fabric._core.tensors import shards
from fabric._core.tensors.quantized import is_wrapper
from fabric._huggingface import transformers_names
from fabric._huggingface.export_folder import as_json
from fabric._huggingface.plain_copy import plain_copy
from fabric._parallel.unwrap import plain_class
from fabric._quantization.find import quantized_weights
from fabric._storage.paths import StoragePath
from fabric.errors import ConfigError, UsageError


@dataclasses.dataclass(eq=False)
class Source:
    """Tensors that are gathered together, and how rank 0 makes entries of a file from them."""

    tensors: dict[str, Any]
    """They are still live, and may be DTensors."""
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] = lambda gathered: gathered


@dataclasses.dataclass
class Export:
    """One set of weights in a folder, with the files that describe it."""

    stem: str
    """What the names of the files of weights begin with."""
    outline: dict[str, Tensor]
    """A meta tensor for each entry of those files."""
    sources: dict[str, Source]
    """Where each entry comes from."""
    configuration: dict[str, bytes]
    """The other files, by name."""
    subfolder: str = ""
    has_index: bool = True
    """Whether its loader reads an index. If not, all weights are in one file."""
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    loader_applies_adapter: bool = False
    """Whether `from_pretrained` would load an adapter that is in the same folder on top of these weights."""
    remark: str | None = None
    """A line of information for the user."""

    @classmethod
    def of(cls, stem: str, tensors: dict[str, Any], configuration: dict[str, bytes], **options: Any) -> "Export":
        """The export of tensors as they are."""
        sources = {name: Source({name: tensor}) for name, tensor in tensors.items()}
        return cls(stem, outline_of(tensors), sources, configuration, **options)


def is_library_model(module: object) -> bool:
    """Whether this is a model of transformers or diffusers."""
    return is_transformers_model(module) or is_diffusers_model(module)


def is_diffusers_model(module: object) -> bool:
    """Whether this is a `ModelMixin`."""
    return is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def files_written_by(save: Callable[[str], Any]) -> dict[str, bytes]:
    """The files that a library's own code writes to a folder. It knows neither URLs nor atomic writes."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def check_scales_are_kept(module: nn.Module, dtype: torch.dtype | None) -> None:
    """Raise if `dtype` would convert the scales of a quantized weight."""
    if dtype is not None and (packed := _packed_weight(module)):
        raise ConfigError(f"dtype={dtype} would round the scales of the quantized weight {packed!r}. Leave dtype out.")


def _packed_weight(module: nn.Module) -> str | None:
    """The name of a quantized weight whose scales are entries of their own in the state dict."""
    names = (prefix + one.name for prefix, one in quantized_weights(module) if not is_wrapper(one.parameter))
    return next(names, None)


# Models of transformers and diffusers


def library_export(module: Any, weights: dict[str, Tensor], dtype: torch.dtype | None) -> Export:
    """The export of a model that `from_pretrained` builds from its configuration. `weights` is its state dict."""
    plain, outline = plain_copy(module), outline_of(weights)
    is_quantized = getattr(module.config, "quantization_config", None) is not None
    if not is_quantized:
        _check_configuration_describes(module, plain, outline)
    if is_diffusers_model(module):
        return Export.of("diffusion_pytorch_model", weights, files_written_by(plain.save_config))

    # transformers ties these names again by itself. Any other tied weight is kept under each name.
    declared = getattr(module, "all_tied_weights_keys", {})
    weights = {name: tensor for name, tensor in weights.items() if weights.get(declared.get(name, "")) is not tensor}
    configuration = files_written_by(partial(_save_transformers_configuration, plain, dtype or module.dtype))
    export = Export.of("model", weights, configuration, loader_applies_adapter=True)
    return export if is_quantized else _with_published_names(export, plain, weights)


def _check_configuration_describes(module: nn.Module, plain: Any, outline: Mapping[str, Tensor]) -> None:
    """`from_pretrained` drops the weights that its new model lacks, and leaves random those that the files lack."""
    if packed := _packed_weight(module):
        raise UsageError(
            f"{packed!r} is quantized, but the model's configuration does not say so, and from_pretrained could not "
            "load the export. Export an adapter that was trained on this model."
        )
    kind = type(plain)
    # Arguments beside the configuration, such as BERT's `add_pooling_layer`, are given to `from_pretrained` too.
    arguments = inspect.getfullargspec(kind.__init__)
    has_options = is_transformers_model(module) and len(arguments.args + arguments.kwonlyargs) > 2
    if has_options and not kind.__module__.startswith("transformers."):
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            if is_diffusers_model(module):
                built = kind.from_config(json.loads(plain.to_json_string())).state_dict()
            else:
                built = kind(copy.deepcopy(plain.config)).state_dict()
    except Exception:  # its constructor needs real values, or more arguments, so there is nothing to compare with
        return
    differing = [name for name in outline if name not in built or built[name].shape != outline[name].shape]
    differing += [name for name in built if name not in outline and not has_options]
    if differing:
        raise UsageError(
            f"from_pretrained would not give this model back: the {kind.__name__} that its configuration describes "
            f"differs from it in {differing[:4]}. After changing a layer, change the configuration to match, as in "
            "`model.config.num_labels = 5`, or put the layer in a module of your own around the model."
        )


def _save_transformers_configuration(plain: Any, dtype: torch.dtype, folder: str) -> None:
    config = copy.deepcopy(plain.config)
    config.architectures = [type(plain).__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    if plain.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(plain, folder, config)  # which copies the source of the model's class
    config.save_pretrained(folder)
    if plain.can_generate():
        plain.generation_config.save_pretrained(folder)


def _with_published_names(export: Export, plain: Any, weights: dict[str, Tensor]) -> Export:
    """Run transformers' conversion on the shapes, to learn which tensors it only renames, and which it splits or joins.

    The latter are converted together with those of the same block: the part of a key up to its first number.
    """
    convert = partial(transformers_names.published, plain)
    outline, keys = convert(export.outline), {meta: key for key, meta in export.outline.items()}
    sources = {name: Source({name: weights[keys.pop(meta)]}) for name, meta in outline.items() if meta in keys}
    blocks: dict[str, list[str]] = {}
    for key in keys.values():
        blocks.setdefault("".join(re.findall(r"^.*?\.\d+\.", key)), []).append(key)
    for block in blocks.values():
        source = Source({key: weights[key] for key in block}, convert)
        sources |= dict.fromkeys(convert({key: export.outline[key] for key in block}), source)
    if sources.keys() != outline.keys():
        raise UsageError(
            "transformers joins weights of different blocks of this model. Pass fabric.full_state_dict(model) to the "
            "model's own save_pretrained() on rank 0."
        )
    return dataclasses.replace(export, outline={name: outline[name] for name in sources}, sources=sources)


# Models of other libraries, such as a SentenceTransformer


def has_own_format(module: nn.Module) -> bool:
    """Whether only the model's own `save_pretrained` knows the layout of its folder."""
    return callable(getattr(type(module), "save_pretrained", None)) and not is_library_model(module)


def own_format_exports(module: nn.Module, full_weights: dict[str, Tensor], folder: Path) -> list[Export]:
    """Have the model save itself, with these unsharded weights, to an empty local folder. Returns what it wrote."""
    save = plain_copy(module, full_weights).save_pretrained
    # For its model card, a SentenceTransformer runs the live model, which one rank cannot do alone.
    options = {"create_model_card": False} if "create_model_card" in inspect.signature(save).parameters else {}
    save(str(folder), **options)
    folders = sorted({file.parent for file in folder.rglob("*") if file.is_file()}, reverse=True)  # the root last
    return [_export_of_files(inner, "/".join(inner.relative_to(folder).parts)) for inner in folders]


def _export_of_files(folder: Path, subfolder: str) -> Export:
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != "README.md")
    stems = {file: re.sub(r"-\d+-of-\d+$", "", file.stem) for file in files if file.suffix == ".safetensors"}
    stem = next(iter(stems.values()), "model")
    parts, index = [file for file in stems if stems[file] == stem], folder / f"{stem}.safetensors.index.json"
    others = {file.name: file.read_bytes() for file in files if file not in (*parts, index)}
    export = Export(stem, {}, {}, others, subfolder, has_index=index in files)
    for part in parts:
        tensors, export.metadata = safetensors_file.open_with_metadata(StoragePath.of(part))
        export.outline |= outline_of(tensors)
        export.sources |= {name: Source({}, partial(_read, name, tensor)) for name, tensor in tensors.items()}
    return export


def _read(name: str, stored: Any, _: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: shards.read(stored)}


# Models of the user's own


def plain_export(module: nn.Module, weights: dict[str, Tensor], place: StoragePath) -> Export:
    """The state dict, and the model's `config` if it has one. `load_raw` loads it."""
    config: Any = getattr(module, "config", None)
    inner = [part for part in module.modules() if is_library_model(part)]
    # Under the inner model's configuration and the wrapper's keys, `from_pretrained` would find no weight at all.
    if inner and (config is None or any(type(config) is type(part.config) for part in inner)):
        if (place / "config.json").kind():
            raise UsageError(
                f"{place} has a config.json, but the {plain_class(inner[0]).__name__} is only a part of this model, so "
                "from_pretrained would not find its weights. Export that part, or give a new folder and load it with "
                "fabric.load_raw()."
            )
        config = None
    if config is None:
        return Export.of("model", weights, {})
    if callable(getattr(config, "save_pretrained", None)):
        return Export.of("model", weights, files_written_by(config.save_pretrained))
    try:
        return Export.of("model", weights, {"config.json": as_json(json.loads(json.dumps(config, default=_as_dict)))})
    except (TypeError, ValueError) as error:
        remark = f"the export has no config.json, because the model's config cannot be written as JSON: {error}"
        return Export.of("model", weights, {}, remark=remark)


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
