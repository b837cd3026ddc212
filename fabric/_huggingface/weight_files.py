"""Finding and opening pretrained weights: a Hugging Face folder, its index, or one file. Their tensors stay on disk."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fabric._checkpoint.format import safetensors_file, single_file
from fabric._checkpoint.load import reading
from fabric._checkpoint.sharded import manifest
from fabric._core.process import progress_bar
from fabric._storage.paths import StoragePath, damaged, wrap_errors
from fabric.errors import CheckpointError, CheckpointNotFoundError, ConfigError

ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
_FORMS = (
    # The names that transformers, diffusers and peft look for, in their order.
    ("model", "safetensors"),
    ("pytorch_model", "bin"),
    ("diffusion_pytorch_model", "safetensors"),
    ("diffusion_pytorch_model", "bin"),
    (ADAPTER_STEM, "safetensors"),
    (ADAPTER_STEM, "bin"),
)
_INDEX = re.compile(r".*\.index(\.[^.]+)?\.json")
_MAX_JSON = 2**26


@dataclass(frozen=True)
class WeightFiles:
    """The files that together hold one state dict."""

    entry: StoragePath
    """The index, or the only file."""
    parts: dict[str, list[str]] | None
    """The name of each file beside the index, with the keys that the index expects there."""

    @property
    def holds_adapter(self) -> bool:
        """Whether peft has saved it, so that it lacks the weights of the base model."""
        return self.entry.name.startswith(f"{ADAPTER_STEM}.")

    def settings(self, name: str) -> dict[str, Any] | None:
        """The contents of a JSON file beside the weights, if these have a library's name and there is one."""
        file = self.entry.parent / name
        if self.entry.name.partition(".")[0] not in dict(_FORMS) or file.kind() is None:
            return None
        return _read_json(file, "it is not a JSON object")

    def open(self, weights_only: bool, verify: bool, rank: int, ranks: int) -> Any:
        """The state dict of all files, whose tensors are read on demand. Each file is verified by one of the ranks."""
        if self.parts is None:
            return _open_file(self.entry, weights_only, verify and rank == 0)
        listed: dict[str, Any] = {}
        unlisted: dict[str, Any] = {}
        for number, (name, keys) in enumerate(progress_bar.track("Checking", self.parts.items())):
            file = self.entry.parent / name
            content = _open_file(file, weights_only, verify and number % ranks == rank)
            if absent := [key for key in keys if not isinstance(content, Mapping) or key not in content]:
                raise CheckpointError(
                    f"{file} lacks {absent[:8]}, which {self.entry.name} says are in it. The two are of different "
                    "versions of the model: download the folder again."
                )
            listed |= {key: content[key] for key in keys}
            unlisted |= content
        return unlisted | listed


def find(place: StoragePath, variant: str | None) -> WeightFiles | None:
    """The files that a path stands for, all of which exist. None if it can only be a folder of fabric's own."""
    kind = None if _is_web_page(place) else place.kind()
    if kind == "directory" and manifest.holds_checkpoint(place):
        return None
    if kind == "file" and variant:
        raise ConfigError(f"variant={variant!r} chooses among a folder's files, but {place} is a file. Remove it.")
    entry = place if kind in ("file", "other") else _entry_of_folder(place, variant)
    if entry is None:
        return None
    if not _INDEX.fullmatch(entry.name):
        return WeightFiles(entry, None)
    parts = read_index(entry)
    if missing := [name for name in parts if (entry.parent / name).kind() is None]:
        raise CheckpointNotFoundError(
            f"{entry.parent} lacks {', '.join(missing[:8])}, which {entry.name} lists. Download the whole folder; "
            "in a job, every rank must be able to see it."
        )
    return WeightFiles(entry, parts)


def _is_web_page(place: StoragePath) -> bool:
    """A web server shows a folder as a page, which fsspec takes for a file. A safetensors file may begin with "<"."""
    if not place.url.startswith("http") or place.kind() != "file":
        return False
    start = place.read(0, 64)[:64]
    return start.lstrip().startswith(b"<") and b"\0" not in start


def _entry_names(variant: str | None) -> list[str]:
    tag = f".{variant}" if variant else ""
    return [name for stem, end in _FORMS for name in (f"{stem}{tag}.{end}", f"{stem}.{end}.index{tag}.json")]


def _entry_of_folder(folder: StoragePath, variant: str | None) -> StoragePath | None:
    # A client may be allowed to read files but not to list them, so ask for each name first.
    for name in _entry_names(variant):
        if (folder / name).kind() in ("file", "other"):
            return folder / name
    names = folder.names()
    words = {word for name in names for word in name.split(".")[1:]}
    variants = sorted(word for word in words if not set(_entry_names(word)).isdisjoint(names))
    if variant is None and len(variants) == 1:
        return _entry_of_folder(folder, variants[0])
    if variants or (variant and names):
        raise CheckpointNotFoundError(
            f"{folder} has no weights for variant={variant!r}. Its variants are {variants}: give one, or none for the "
            "plain weights."
        )
    if others := [name for name in names if name.endswith((".safetensors", ".bin")) or _INDEX.fullmatch(name)]:
        raise CheckpointNotFoundError(
            f"{folder} has neither model.safetensors nor model.safetensors.index.json, but it has "
            f"{', '.join(others[:8])}. Name the file that holds the weights or lists them, or download the index."
        )
    if "model_index.json" in names:
        raise CheckpointNotFoundError(f"{folder} is a diffusers pipeline. Give one model's subfolder, such as unet.")
    if "config.json" in names:
        raise CheckpointNotFoundError(
            f"{folder} has a config.json but no weights. Download model.safetensors, or its index and its parts."
        )
    return None


def read_index(index: StoragePath) -> dict[str, list[str]]:
    """The name of each file that an index lists, with its keys."""
    cause = "it is not JSON with a 'weight_map' from keys to the names of files"
    weight_map = _read_json(index, cause).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise damaged(index, cause)
    parts: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        parts.setdefault(name, []).append(key)
    for name in parts:  # by name alone, since the files in the Hub's cache are links that lead out of their folder
        if os.path.isabs(name) or ".." in name.split("/"):
            raise damaged(index, f"it lists {name!r}, which is outside its folder")
    return dict(sorted(parts.items()))


def _read_json(file: StoragePath, cause: str) -> dict[str, Any]:
    file.check_size(_MAX_JSON)
    data = file.read()
    single_file.refuse_lfs_pointer(file, data)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged(file, cause) from None
    if not isinstance(content, dict):
        raise damaged(file, cause)
    return content


def _open_file(file: StoragePath, weights_only: bool, verify: bool) -> Any:
    """Parts of a file can be read from a disk, and those of a safetensors file from a server that sends ranges too."""

    def read_file(place: StoragePath) -> Any:
        if single_file.format_of(place) == "safetensors":
            return safetensors_file.open_tensors(place)
        return single_file.read(place, weights_only, lazy=True)

    def open_in_place(place: StoragePath) -> Any:
        if verify:
            reading.verify(place)
        return reading.read(place, read_file)

    with wrap_errors("read", file):
        if file.local or (_serves_ranges(file) and single_file.format_of(file) == "safetensors"):
            return open_in_place(file)
        with tempfile.TemporaryDirectory(prefix="fabric-") as folder:  # the copy lasts as long as it is open or mapped
            copy = StoragePath.of(folder) / "weights"
            file.fs.get_file(file.path, copy.path)
            try:
                return open_in_place(copy)
            except CheckpointError as error:
                raise type(error)(str(error).replace(str(copy), str(file))) from None


def _serves_ranges(file: StoragePath) -> bool:
    """A simple web server answers a request for one byte with the whole file."""
    return not file.url.startswith("http") or len(file.read(1, 1)) == 1
