"""The manifest of a sharded checkpoint: which files in the folder are the checkpoint, and their checksums.

Each save has new file names, so the earlier checkpoint stays intact until the manifest is replaced.
"""

import json
import re
import zlib
from typing import Any

from fabric._checkpoint.format.verifying import checksum
from fabric._checkpoint.format.version import VERSION, check_version
from fabric._core.process import progress_bar
from fabric._storage import pointers
from fabric._storage.paths import StoragePath, damaged
from fabric.errors import IncompleteCheckpointError

NAME, METADATA = "manifest.json", ".metadata"
SAVE_FILE = re.compile(r"(?:__\d+|values|\.metadata)_([0-9a-f]{8})(?:\.distcp|\.pt)?")
MAX_BYTES, MAX_METADATA_BYTES = 2**24, 2**31
"""The limits on those two files: enough for 250,000 ranks, and for ten million shards."""


def dumps(save: str, files: dict[str, dict[str, int]]) -> bytes:
    """The contents of the manifest that makes the files of `save` the checkpoint."""
    return _with_checksum({"version": VERSION, "save": save, "files": files})


def _with_checksum(manifest: dict[str, Any]) -> bytes:
    return json.dumps({**manifest, "crc32": zlib.crc32(json.dumps(manifest).encode())}).encode()


def read(folder: StoragePath) -> dict[str, Any]:
    """The manifest, checked against its own checksum."""
    place = pointers.readable(folder / NAME)
    if not place.kind():
        if any(name.endswith((".safetensors", ".bin")) for name in folder.names()):
            raise IncompleteCheckpointError(
                f"{folder} is a folder of Hugging Face, its Trainer or Accelerate, and no checkpoint of fabric's. Load "
                "its weights with fabric.load_raw(folder, model), and an optimizer's file with "
                "fabric.load_raw(file, optimizer)."
            )
        raise IncompleteCheckpointError(
            f"{folder} is a folder with no {NAME}: it is no checkpoint of fabric's, its save did not finish, or a copy "
            "has left that file out. Name a file in it, or use fabric.resume() for a folder of numbered checkpoints."
        )
    place.check_size(MAX_BYTES)
    data = place.read()
    try:
        manifest = json.loads(data)
        del manifest["crc32"]
        has_checksum = _with_checksum(manifest) == data
    except (ValueError, KeyError, TypeError, RecursionError):
        has_checksum = False
    if not has_checksum:
        raise damaged(folder / NAME, "its checksum does not match its contents")
    check_version(folder, manifest.get("version"))
    if not _has_fields(manifest):
        raise damaged(folder / NAME, "its fields are not those of a manifest")
    if foreign := [name for name in manifest["files"] if name != METADATA and not SAVE_FILE.fullmatch(name)]:
        raise damaged(folder / NAME, f"it names the file {foreign[0]!r}, which no save writes")
    return manifest


def _has_fields(manifest: dict[str, Any]) -> bool:
    try:
        has_sums = all(type(sums["size"]) is type(sums["crc32"]) is int for sums in manifest["files"].values())
        return has_sums and bool(re.fullmatch("[0-9a-f]{8}", manifest["save"]))
    except (KeyError, TypeError, AttributeError):
        return False


def staged_metadata(folder: StoragePath, save: str) -> StoragePath:
    """Where a save writes its metadata. torch needs the name `.metadata`, which is the earlier checkpoint's so far."""
    return folder / f"{METADATA}_{save}"


def file(folder: StoragePath, manifest: dict[str, Any], name: str) -> StoragePath:
    """The path of one of the manifest's files, which must exist and have its size."""
    staged = staged_metadata(folder, manifest["save"])
    place = staged if name == METADATA and staged.kind() else folder / name
    if name not in manifest["files"] or not place.kind():
        raise damaged(folder, f"its file {name} is missing")
    place.check_size(MAX_METADATA_BYTES if name == METADATA else None)
    if (size := place.size()) != (saved := manifest["files"][name]["size"]):
        raise damaged(place, f"it is {'truncated' if size < saved else 'too long'}, with {size:,} bytes of {saved:,}")
    return place


def verify(folder: StoragePath, rank: int, ranks: int) -> None:
    """Raise if a file is damaged. The ranks divide the files among them."""
    manifest = read(folder)
    sizes = {name: sums["size"] for name, sums in list(manifest["files"].items())[rank::ranks]}
    for name in progress_bar.track("Checking", sizes, sizes.__getitem__):
        if not is_intact(folder, manifest, name):
            raise damaged(folder / name, "its checksum does not match its contents")


def is_intact(folder: StoragePath, manifest: dict[str, Any], name: str) -> bool:
    """Whether one of the manifest's files has its checksum."""
    return checksum(file(folder, manifest, name), manifest["files"][name]["size"]) == manifest["files"][name]["crc32"]


def holds_checkpoint(folder: StoragePath) -> bool:
    """Whether a save to this folder was committed, whatever has become of it since."""
    names = pointers.readable_names(folder)
    return NAME in names and any(map(SAVE_FILE.fullmatch, names))
