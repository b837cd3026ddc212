"""`load_raw`: a bare state dict, or a Hugging Face folder with its settings, into a module or an optimizer.

`weight_files` finds and opens the files, `key_matching` gives their entries the model's keys, and `restore` loads them.
"""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint.checkpointer import Checkpointer
from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._checkpoint.load import reading
from fabric._checkpoint.load.restore import restore_weights
from fabric._checkpoint.rank_zero import on_rank_zero
from fabric._core.config.optional import is_transformers_model, too_old_library
from fabric._core.process import progress_bar
from fabric._core.process.log import logger
from fabric._core.process.timeline import Activity
from fabric._core.tensors.torch_private import without_wrapper_names
from fabric._huggingface import export_folder, key_matching, weight_checks, weight_files
from fabric._huggingface.key_matching import Match, Rename
from fabric._huggingface.weight_files import ADAPTER_CONFIG, WeightFiles
from fabric._setup import postponed_draws
from fabric._step.module import original
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointError, CheckpointKeyError, CheckpointNotFoundError, ConfigError

_GENERATION_CONFIG = "generation_config.json"


class LoadResult(NamedTuple):
    """What `load_raw` has not loaded. With `strict=True`, and for an optimizer, all lists are empty."""

    missing_keys: list[str]
    """The model's keys that the file lacks. They keep their values."""
    unexpected_keys: list[str]
    """The file's keys that the model lacks."""
    mismatched_keys: list[str]
    """The model's keys that have another shape in the file. They keep their values."""


def load_raw(
    checkpointer: Checkpointer,
    path: Any,
    obj: nn.Module | Optimizer,
    strict: bool,
    rename: Rename | None,
    variant: str | None,
    weights_only: bool,
    verify: bool,
) -> LoadResult:
    """See `Fabric.load_raw`."""
    _check_arguments(obj, rename, variant)
    comm = checkpointer.comm
    with comm.long_call("load_raw", Activity.LOADING), progress_bar.showing(comm.rank):
        place = checkpointer.path_to_read(path)
        if isinstance(obj, Optimizer):
            checkpointer.load_from(place, obj, strict, weights_only, verify)
            return LoadResult([], [], [])
        module = original(obj)
        if advice := too_old_library(module):
            raise ConfigError(advice)
        checkpointer.wait_for_background()
        with wrap_errors("loaded", place):
            on_rank_zero(comm, lambda: export_folder.mend(place))
            files = comm.run_or_raise_all(lambda: _find(path, place, variant))
            if files is None:
                saved = reading.open_checkpoint(place, comm, weights_only, verify)
            else:
                saved = comm.run_or_raise_all(lambda: files.open(weights_only, verify, comm.rank, comm.size))
            with postponed_draws.suspended():
                match = comm.run_or_raise_all(lambda: _match(place, files, saved, module, rename, strict))
            generation = comm.run_or_raise_all(lambda: _generation_config(files, match.base))
            keys = restore_weights(checkpointer.strategy, str(place), module, match.values, strict, match.omitted)
    if generation is not None:
        match.base.generation_config = generation
    missing, unexpected = ([without_wrapper_names(str(key)) for key in some] for some in keys)
    result = LoadResult(missing, unexpected, list(match.mismatched))
    if any(result) and comm.rank == 0:
        logger.info(_report(place, result))
    return result


def _check_arguments(obj: Any, rename: Any, variant: Any) -> None:
    if not isinstance(obj, nn.Module | Optimizer):
        raise ConfigError(
            f"load_raw takes a module or an optimizer, but got a {type(obj).__name__}. Use fabric.load()."
        )
    if rename is not None and not callable(rename):
        raise ConfigError(f"rename={rename!r} is not valid. Give a function from a file's key to the model's.")
    if variant is not None and not (isinstance(variant, str) and re.fullmatch(r"[\w-]+", variant)):
        raise ConfigError(f"variant={variant!r} is not valid. Give the word in the files' names, such as 'fp16'.")
    if isinstance(obj, Optimizer) and (rename or variant):
        raise ConfigError("rename= and variant= are for the weights of a module, not for an optimizer. Remove them.")


def _find(path: Any, place: StoragePath, variant: str | None) -> WeightFiles | None:
    files = weight_files.find(place, variant)
    if files is None and place.kind() is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", os.fspath(path)):
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {place}. Check the path; in a job, every rank must be able to see it. For a "
            f"model on the Hugging Face Hub, give huggingface_hub.snapshot_download({os.fspath(path)!r}) as the path."
        )
    return files


def _match(
    place: StoragePath, files: WeightFiles | None, saved: Any, module: nn.Module, rename: Rename | None, strict: bool
) -> Match:
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{place} holds a {type(saved).__name__}, not a module's state dict. Use torch.load().")
    holds_adapter = files is not None and files.holds_adapter
    config = next(iter(getattr(module, "peft_config", {}).values()), None)
    if files and holds_adapter and (settings := files.settings(ADAPTER_CONFIG)):
        if config is not None:
            weight_checks.check_adapter_settings(settings, config, str(files.entry.parent / ADAPTER_CONFIG))
        elif rename is None:
            raise CheckpointError(
                f"{place} holds an adapter, and the model has none. Load the base's weights, add the adapter with "
                "peft.get_peft_model(), and then load this folder."
            )
    match = key_matching.match(saved, module, rename, holds_adapter)
    if strict and match.mismatched:
        key, (there, here) = next(iter(match.mismatched.items()))
        raise CheckpointError(
            f"{place} does not fit the model: {key!r} has shape {there} there, but {here} here. Build the same model, "
            "or for a new head pass strict=False."
        )
    nested = [key for key, value in saved.items() if isinstance(value, Mapping) and any(map(is_tensor, value.values()))]
    if nested and not match.has_key_of_model:
        raise CheckpointKeyError(
            f"No key of {place} is one of the model: it is not a bare state dict, but holds one under {nested[0]!r}. "
            f"Use fabric.load(path, {{{nested[0]!r}: model}})."
        )
    return match


def _generation_config(files: WeightFiles | None, model: Any) -> Any:
    """The folder's generation settings, as `from_pretrained` reads them, or None if there are none for this model."""
    if files is None or not (is_transformers_model(model) and model.can_generate()):
        return None
    if (settings := files.settings(_GENERATION_CONFIG)) is None:
        return None
    current = model.generation_config
    with tempfile.TemporaryDirectory() as folder:  # transformers takes no URL
        Path(folder, _GENERATION_CONFIG).write_text(json.dumps(settings | {"_from_model_config": False}))
        loaded = type(current).from_pretrained(folder)
    if current.to_dict().get("_from_model_config"):  # then only the program can have changed it
        initial = type(current).from_model_config(model.config).to_dict()
        for name, value in current.to_dict().items():
            if value != initial.get(name):
                setattr(loaded, name, getattr(current, name))
    return loaded


def _report(place: StoragePath, result: LoadResult) -> str:
    """The lines name layers, not keys, so that the two keys of a new head cannot crowd out those of a backbone."""
    lines = [f"{place} is loaded, except for these keys:"]
    for what, keys in zip(("not in the file", "not in the model", "of another shape"), result, strict=True):
        if keys:
            layers = list(dict.fromkeys(re.sub(r"(\.\d+)\..*|\.[^.]*$", r"\1.*", key, count=1) for key in keys))
            lines.append(f"  {len(keys)} {what}: {', '.join(layers[:20])}{', ...' if len(layers) > 20 else ''}")
    return "\n".join(lines)
