"""The files of a Hugging Face folder, and replacing them so that old and new weights never load together.

Loaders expect fixed names, and begin at the folder's *entry*: its only file of weights, or the index of its parts. All
files are first written under temporary names, while the old export is untouched. Then they are renamed, the entry last.

If the configuration is unchanged and no part takes the name of an old one, the entry's rename is the moment at which
the old export becomes the new one. Otherwise there is no such rename, so the old weights are deleted first, and for a
moment the folder does not load. A marker then says that the temporary files are complete, and `mend` finishes what a
kill has interrupted.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fabric._checkpoint.format import safetensors_writer
from fabric._core.process.log import logger
from fabric._huggingface.weight_files import ADAPTER_CONFIG, read_index
from fabric._storage.checksums import Writer
from fabric._storage.paths import StoragePath, clear_temporaries, temporaries, temporary_for
from fabric.errors import CheckpointError, DamagedCheckpointError

_MARKER = re.compile(r"\.(.+)\.(\w{8})\.fabric-commit")


def split_into_files(outline: Mapping[str, Tensor], stem: str, max_bytes: float) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file, by its name. A tensor that is larger than the limit has a file of its own."""
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in outline.items():
        if parts[-1] and size + tensor.nbytes > max_bytes:
            parts.append({})
            size = 0
        parts[-1][name] = tensor
        size += tensor.nbytes
    names = [f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors" for number in range(1, len(parts) + 1)]
    if len(parts) == 1:
        names = [f"{stem}.safetensors"]
    return {name: safetensors_writer.in_file_order(part) for name, part in zip(names, parts, strict=True)}


class ExportFolder:
    """The replacement of one folder's weights. Only rank 0 calls its methods.

    Args:
        place: The folder.
        stem: What the names of the files of weights begin with, such as `"model"`.
    """

    def __init__(self, place: StoragePath, stem: str) -> None:
        self._place, self._stem = place, stem
        self._single, self._index = _entries(stem)
        self._weights = rf"{re.escape(stem)}(-\d{{5,}}-of-\d{{5,}})?\.safetensors"
        self._token = secrets.token_hex(4)
        self._staged: list[str] = []
        """The names of the files that have been written and not committed."""
        self._is_new = self._changes_configuration = False

    def begin(self, configuration: Mapping[str, bytes]) -> None:
        """Clear up after killed exports, and write the files that hold no weights, where they differ from the old."""
        self._is_new = self._place.kind() is None
        mend(self._place)
        for name in self._place.names():
            if (marker := _MARKER.fullmatch(name)) and marker[1] == self._stem:
                (self._place / name).remove()
        clear_temporaries(self._place, "|".join([self._weights, *map(re.escape, [self._index, *configuration])]))
        for name, data in configuration.items():
            old = self._place / name
            if old.kind() != "file" or old.read(0, len(data) + 1) != data:
                self._changes_configuration = True
                with self._create(name) as writer:
                    writer.write(data)

    def write_weights(
        self, name: str, outline: Mapping[str, Tensor], values: Iterator[Tensor], metadata: Mapping[str, str]
    ) -> None:
        """Write one safetensors file."""
        with self._create(name) as writer:
            safetensors_writer.write(self._place / name, writer, outline, values, metadata)

    def write_index(self, files: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Write which file has which tensor."""
        size = sum(tensor.nbytes for outline in files.values() for tensor in outline.values())
        weight_map = {name: file for file, outline in files.items() for name in outline}
        with self._create(self._index) as writer:
            writer.write(as_json({"metadata": {"total_size": size}, "weight_map": weight_map}))

    @contextlib.contextmanager
    def _create(self, name: str) -> Iterator[Writer]:
        """Write a file under its temporary name. It gets the mode of its predecessor, or else of the old weights."""
        target = self._place / name
        if target.kind() == "directory":
            raise CheckpointError(f"{target} is a folder, where a file must go. Move it away first.")
        predecessor = name if target.kind() else next(iter(self._old_weights()), name)
        self._staged.append(name)
        with temporary_for(target, self._token).create(like=self._place / predecessor) as writer:
            yield writer

    def commit(self, set_adapter_aside: bool) -> None:
        """Replace the old export. With `set_adapter_aside`, an adapter in the folder is taken out of use."""
        place, staged, old = self._place, self._staged, self._old_weights()
        if not all(temporary_for(place / name, self._token).kind() for name in staged):
            raise CheckpointError(f"Another job is exporting to {place} too. Give each job a folder of its own.")
        sets_aside = set_adapter_aside and (place / ADAPTER_CONFIG).kind() is not None
        replaces_parts = any(name in staged for name in old if name not in (self._single, self._index))
        marker = place / f".{self._stem}.{self._token}.fabric-commit"
        if self._changes_configuration or sets_aside or replaces_parts or not (place / self._single).can_replace():
            with marker.create():
                self._staged = []  # from here on, a failure must keep them
            for name in old:
                (place / name).remove()
        if sets_aside:
            (place / ADAPTER_CONFIG).rename(place / f"{ADAPTER_CONFIG}.old", atomic=False)
            logger.info(
                f"{place} held an adapter, which from_pretrained would have applied to the new weights. "
                f"Its {ADAPTER_CONFIG} is now {ADAPTER_CONFIG}.old."
            )
        _rename_all(place, self._stem, self._token)
        for name in old:
            if name not in staged:
                (place / name).remove()
        marker.remove()

    def _old_weights(self) -> list[str]:
        """The files of the export that is there, its entries first. Other programs name the parts in other ways."""
        names, listed = self._place.names(), []
        if self._index in names:
            with contextlib.suppress(DamagedCheckpointError):  # a damaged index is replaced like any other
                listed = [name for name in read_index(self._place / self._index) if name.endswith(".safetensors")]
        parts = [name for name in names if re.fullmatch(self._weights, name) or name in listed]
        return [name for name in dict.fromkeys([self._index, self._single, *parts]) if name in names]

    def discard(self) -> None:
        """After a failure, delete what has not been committed."""
        with contextlib.suppress(OSError):  # the failure that led here is the one to report
            for name in self._staged:
                temporary_for(self._place / name, self._token).remove()
            if self._is_new:
                self._place.remove_if_empty()


def mend(folder: StoragePath) -> None:
    """If an export was killed after it had deleted the old entry, give its files their names."""
    names = folder.names()
    for marker in filter(None, map(_MARKER.fullmatch, names)):
        stem, token = marker.groups()
        if set(_entries(stem)).isdisjoint(names):
            _rename_all(folder, stem, token)
            (folder / marker[0]).remove()


def _rename_all(folder: StoragePath, stem: str, token: str) -> None:
    entries = _entries(stem)
    targets = [target for temporary, target in temporaries(folder, ".+") if temporary == temporary_for(target, token)]
    for target in sorted(targets, key=lambda target: (target.name in entries, target.name)):
        with contextlib.suppress(FileNotFoundError):  # a job that reads the folder has come first, in `mend`
            temporary_for(target, token).rename(target, atomic=False)


def _entries(stem: str) -> tuple[str, str]:
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def as_json(value: Any) -> bytes:
    """The contents of a JSON file."""
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
