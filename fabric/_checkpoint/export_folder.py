"""The files of a Hugging Face folder, and replacing them so that old and new weights never load together.

Loaders expect fixed file names and know no manifest, so no single rename can commit an export. Instead every file is
first written under a temporary name, while the old export is untouched. The commit then takes only renames:

1. The old index and weights are deleted, the index first. From here on the folder does not load.
2. The configuration and the weights get their names, and last the index. Now it loads again.

A failure before the commit leaves the old export, and a kill during it leaves a folder that loaders refuse.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fabric._checkpoint.storage import StoragePath, Writer, clear_temporaries
from fabric._core.log import logger
from fabric.errors import CheckpointError, ConfigError

ADAPTER_STEM, ADAPTER_CONFIG = "adapter_model", "adapter_config.json"
_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}


def parse_size(size: Any) -> int:
    """The number of bytes that `max_shard_size` stands for."""
    count = size if type(size) is int else 0
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Z]+)\s*", size.upper()) if isinstance(size, str) else None
    if match and match[2] in _UNITS:
        count = int(float(match[1]) * _UNITS[match[2]])
    if count < 1:
        raise ConfigError(f"max_shard_size={size!r} is not valid. Give a number of bytes, or a size such as '5GB'.")
    return count


def split_into_files(outline: Mapping[str, Tensor], stem: str, max_bytes: int) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file, by its name. A tensor that is larger than the limit has a file of its own."""
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in outline.items():
        # peft reads an adapter from one file only.
        if parts[-1] and size + tensor.nbytes > max_bytes and stem != ADAPTER_STEM:
            parts.append({})
            size = 0
        parts[-1][name] = tensor
        size += tensor.nbytes
    if len(parts) == 1:
        return {f"{stem}.safetensors": parts[0]}
    return {f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors": part for number, part in enumerate(parts, 1)}


class ExportFolder:
    """The replacement of one folder's weights. Only rank 0 calls its methods.

    Args:
        place: The folder.
        stem: What the names of the files of weights begin with, such as `"model"`.
    """

    def __init__(self, place: StoragePath, stem: str) -> None:
        self.place, self._stem = place, stem
        self._index = f"{stem}.safetensors.index.json"
        self._weights = rf"{stem}(-\d{{5,}}-of-\d{{5,}})?\.safetensors"
        self._staged: dict[str, StoragePath] = {}
        """The temporary path of each file by its name, in the order in which they get their names."""
        self._is_new = False

    def begin(self, configuration: Mapping[str, bytes]) -> None:
        """Delete what killed exports have left, and write the files that hold no weights."""
        kind = self.place.kind()
        if kind not in (None, "directory"):
            raise CheckpointError(f"{self.place} is a file, but save_pretrained writes a folder. Give another path.")
        self._is_new = kind is None
        clear_temporaries(self.place, "|".join([self._weights, *map(re.escape, [self._index, *configuration])]))
        for name, data in configuration.items():
            with self.create(name) as writer:
                writer.write(data)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Writer]:
        """Write a file, which has a temporary name until the commit."""
        if (self.place / name).kind() == "directory":
            raise CheckpointError(f"{self.place / name} is a folder, where a file must go. Move it away first.")
        self._staged[name] = self.place / f".{name}.{secrets.token_hex(4)}.fabric-tmp"
        with self._staged[name].create() as writer:
            yield writer

    def write_index(self, files: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Write which file has which tensor. An adapter has no index."""
        if self._stem == ADAPTER_STEM:
            return
        size = sum(tensor.nbytes for outline in files.values() for tensor in outline.values())
        weight_map = {name: file for file, outline in files.items() for name in outline}
        with self.create(self._index) as writer:
            writer.write(as_json({"metadata": {"total_size": size}, "weight_map": weight_map}))

    def commit(self, set_adapter_aside: bool) -> None:
        """Replace the old export. With `set_adapter_aside`, an adapter in the folder is taken out of use."""
        names, indexed = self.place.names(), self._indexed_files()
        old_weights = [name for name in names if re.fullmatch(self._weights, name) or name in indexed]
        for name in (self._index, *old_weights):
            if name in names:
                (self.place / name).remove()
        sets_aside = set_adapter_aside and ADAPTER_CONFIG in names
        if sets_aside:
            (self.place / ADAPTER_CONFIG).rename(self.place / f"{ADAPTER_CONFIG}.old")
        for name, temporary in self._staged.items():
            temporary.rename(self.place / name)
        self._staged = {}
        if sets_aside:
            logger.info(
                "%s held an adapter, which from_pretrained would have applied to the new weights. Its %s is now %s.",
                self.place,
                ADAPTER_CONFIG,
                f"{ADAPTER_CONFIG}.old",
            )

    def _indexed_files(self) -> set[str]:
        """The files that the old index names. Other programs name them in other ways than this one."""
        if (self.place / self._index).kind() != "file":
            return set()
        try:
            return set(json.loads((self.place / self._index).read())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError):  # a damaged index is replaced like any other
            return set()

    def discard(self) -> None:
        """After a failure, delete what has not been committed."""
        with contextlib.suppress(OSError):  # the failure that led here is the one to report
            for temporary in self._staged.values():
                temporary.remove()
            if self._is_new and not self.place.names():
                self.place.remove()


def as_json(value: Any) -> bytes:
    """The contents of a JSON file."""
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
