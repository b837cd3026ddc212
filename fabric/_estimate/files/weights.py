"""Loads that read no weights. The dry run always begins at the first step, as if there were no checkpoint."""

import importlib
import os
import zipfile
from typing import Any

import torch
from torch import Tensor

from fabric._core.config.optional import is_installed
from fabric._core.tensors import tree
from fabric._estimate.patching import around, do_nothing, replace
from fabric._estimate.tensors.storages import HOST, drop_values
from fabric._huggingface.load import LoadResult
from fabric.errors import UsageError
from fabric.fabric import Fabric

_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def install() -> None:
    replace(Fabric, "load_raw", lambda *args, **kwargs: LoadResult([], [], []))
    replace(Fabric, "resume", do_nothing)
    replace(Fabric, "load", _load)
    around(torch, "load", _torch_load)
    if is_installed("safetensors"):
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # transformers' threads would run outside the dry run's mode
        for name in ("safetensors", "safetensors.torch"):
            around(importlib.import_module(name), "safe_open", _SafetensorsHeader)


def _load(fabric: Fabric, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
    if state is None:
        raise UsageError(
            f"fabric.load({os.fspath(path)!r}) would return the checkpoint's contents, which an estimate does not "
            "read. Estimate a run that starts afresh, or pass the state to load into."
        )
    return {}


def _torch_load(load: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The file is mapped, so that token ids are there when they are used. Floats are never looked at."""
    is_path = isinstance(file, str | os.PathLike)
    if not is_path or str(map_location) == "meta":
        return load(file, map_location, *args, **kwargs)
    with open(file, "rb") as opened:  # the script may have saved it, and then it lies in the scratch folder
        can_map, path = zipfile.is_zipfile(opened), opened.name
    loaded = load(path, HOST, *args, **kwargs | {"mmap": can_map})
    for _, leaf in tree.leaves(loaded):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim():
            drop_values(leaf)
    return loaded


class _SafetensorsHeader:
    """`safe_open`, whose floating-point tensors have the file's shapes and no values."""

    def __init__(self, safe_open: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> None:
        self._file, self._is_for_torch = safe_open(filename, framework), framework in ("pt", "torch", "pytorch")

    def __enter__(self) -> "_SafetensorsHeader":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> Any:
        stored = self._file.get_slice(name)
        return _Slice(stored) if self._is_for_torch and stored.get_dtype() in _FLOATS else stored

    def get_tensor(self, name: str) -> Any:
        stored = self.get_slice(name)
        return stored[...] if isinstance(stored, _Slice) else self._file.get_tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


class _Slice:
    def __init__(self, stored: Any) -> None:
        self.get_shape, self.get_dtype = stored.get_shape, stored.get_dtype

    def __getitem__(self, index: Any) -> Tensor:
        tensor = torch.empty(self.get_shape(), dtype=_FLOATS[self.get_dtype()], device=HOST)
        drop_values(tensor)
        return tensor[index]
