"""Checkpoints, exports and logs, which a dry run skips. They would be large, or go to a server."""

import importlib
import io
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import fsspec
import torch
from torch import Tensor, nn

from fabric import loggers
from fabric._core.config.optional import is_installed
from fabric._core.tensors import tree
from fabric._estimate.patching import around, do_nothing, replace
from fabric._estimate.tensors.storages import stand_in_of
from fabric.fabric import Fabric

_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize")


def install(scratch: Path) -> None:
    for name in ("save", "checkpoint"):
        replace(Fabric, name, _save)
    for name in ("save_pretrained", "log", "log_dict", "_share_log_folders"):
        replace(Fabric, name, do_nothing)
    _silence_loggers(scratch)
    around(torch, "save", _torch_save)
    around(fsspec.AbstractFileSystem, "open", _open_url)
    # These write in native code, past the scratch folder.
    if is_installed("safetensors"):
        replace(importlib.import_module("safetensors.torch"), "save_file", lambda _, filename, **__: _touch(filename))
    if is_installed("tokenizers"):
        replace(importlib.import_module("tokenizers").Tokenizer, "save", lambda _, path, **__: _touch(path))
    if is_installed("pyarrow"):
        around(importlib.import_module("pyarrow"), "memory_map", _map_arrow_file)


def _silence_loggers(scratch: Path) -> None:
    for kind in (getattr(loggers, name) for name in loggers.__all__ if name != "Logger"):
        for name in _LOGGER_METHODS:
            replace(kind, name, do_nothing)
        kind.experiment = MagicMock()  # which accepts any call
        kind.version, kind.log_dir = 0, str(scratch)
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{scratch}/mlflow.db"


def _save(*args: Any, blocking: bool = True, **kwargs: Any) -> Future[None] | None:
    done: Future[None] = Future()
    done.set_result(None)
    return None if blocking else done


def _torch_save(save: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Data that has values is written to the scratch folder, since the script may load it again."""
    if isinstance(f, io.BytesIO):  # as when a tensor is pickled
        save(obj, f, *args, **kwargs)
    elif isinstance(f, str | os.PathLike):
        with open(f, "wb") as file:
            if all(_has_values(leaf) for _, leaf in tree.leaves(obj)):
                save(obj, file, *args, **kwargs)


def _has_values(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and stand_in_of(value) is None
    return not isinstance(value, nn.Module | torch.optim.Optimizer)


def _touch(path: Any) -> None:
    with open(path, "wb"):
        pass


def _map_arrow_file(memory_map: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """`Dataset.map` writes beside a data set's own files, and so to the scratch folder, but reads in native code."""
    with open(path, "rb") as file:
        return memory_map(file.name, *args, **kwargs)


def _open_url(open_file: Any, system: Any, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
    if set(mode).isdisjoint("wax+") or getattr(system, "local_file", False):
        return open_file(system, path, mode, *args, **kwargs)
    return open(os.devnull, "wb" if "b" in mode else "w")
