"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format, committed by a manifest.

The files are written and read here, from that library's own records: its writer makes no checksums and cannot
replace a checkpoint safely, and its reader unpickles without limit. Each save has new file names, so the earlier
checkpoint stays whole until the manifest is replaced.
"""

import io
import json
import pickle
import re
import secrets
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.filesystem import _StorageInfo

from fabric._checkpoint import single_file
from fabric._checkpoint.single_file import damaged
from fabric._checkpoint.storage import Place, checksum
from fabric._checkpoint.version import VERSION, check_version
from fabric._comm.channel import Channel
from fabric._core import shards, tree
from fabric.errors import CheckpointError, DamagedCheckpointError, IncompleteCheckpointError

MANIFEST, _METADATA, _REFERENCE = "manifest.json", ".metadata", "__tensor__"
_OURS = re.compile(r"__\d+_([0-9a-f]{8})\.distcp|values_([0-9a-f]{8})\.pt|\.metadata_([0-9a-f]{8})")


@dataclass
class Parts:
    """What one rank is to write."""

    save: str
    """The name that this save's files share."""
    blocks: list[tuple[str, shards.Region, Tensor]]
    values: Any
    """The tree, with a reference in place of each tensor. Rank 0 writes it."""
    tensors: dict[str, tuple[torch.Size, torch.dtype, tuple[str, ...]]]


def divide(state: dict[str, Any], channel: Channel, pieces: Any) -> Parts:
    """Decide which rank writes which block. `pieces(tensor)` lists this rank's blocks of a tensor that is sharded."""
    parts = Parts(secrets.token_hex(4), [], None, {})
    held: list[tuple[str, shards.Region, Tensor]] = []

    def refer(path: tree.Path, leaf: Any) -> Any:
        dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_quantized
        if not dense or path[:2] == ("__fabric__", "ranks"):
            return leaf
        name = ".".join(map(str, path))
        while name in parts.tensors:
            name += "_"
        parts.tensors[name] = leaf.shape, leaf.dtype, tuple(map(str, path))
        blocks = pieces(leaf)
        if blocks is None:
            blocks = [(shards.region(leaf), leaf.detach())] if channel.rank == 0 else []
        held.extend((name, block, values) for block, values in blocks)
        return {_REFERENCE: name}

    parts.values = tree.map_leaves(refer, state)
    offers = channel.values((parts.save, [(name, block) for name, block, _ in held]))
    taken = {offer for _, theirs in offers[: channel.rank] for offer in theirs}
    parts.save = offers[0][0]
    parts.blocks = [(name, block, values) for name, block, values in held if (name, block) not in taken]
    return parts


def write(folder: Place, parts: Parts, channel: Channel) -> None:
    """Write this rank's blocks and, on rank 0, commit the checkpoint. All ranks call this."""
    channel.together(lambda: _clear(folder) if channel.rank == 0 else None)
    try:
        written = channel.values(channel.together(lambda: _write_blocks(folder, parts, channel.rank)))
        channel.together(lambda: _commit(folder, parts, written) if channel.rank == 0 else None)
    finally:
        if channel.rank == 0:
            _clear(folder)


def _write_blocks(folder: Place, parts: Parts, rank: int) -> tuple[str, dict[str, int], list[Any]]:
    file, index = f"__{rank}_{parts.save}.distcp", []
    with (folder / file).create() as writer:
        for name, block, values in parts.blocks:
            start, values = writer.size, values.cpu()
            torch.save(values if values.untyped_storage().nbytes() == values.nbytes else values.clone(), writer)  # type: ignore[arg-type]
            index.append((name, block, start, writer.size - start))
    return file, {"size": writer.size, "crc32": writer.crc32}, index


def _commit(folder: Place, parts: Parts, written: list[tuple[str, dict[str, int], list[Any]]]) -> None:
    files = {file: sums for file, sums, _ in written}
    if unseen := [file for file in files if not (folder / file).kind()]:
        raise CheckpointError(
            f"Rank 0 cannot see {unseen[0]}: a sharded checkpoint needs storage that all machines share."
        )
    described = {
        name: records.TensorStorageMetadata(records.TensorProperties(dtype), shape, [])
        for name, (shape, dtype, _) in parts.tensors.items()
    }
    storage = {}
    for file, _, index in written:
        for name, (offsets, sizes), start, length in index:
            if name not in described:
                raise CheckpointError(
                    f"Only some ranks have the tensor {name!r}. Save a state with the same keys on all."
                )
            if all(sizes) or not described[name].size.numel():
                described[name].chunks.append(records.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
                storage[records.MetadataIndex(name, offsets)] = _StorageInfo(file, start, length)
    paths = {name: path for name, (_, _, path) in parts.tensors.items()}
    metadata = records.Metadata(dict(described), paths, storage, version="1.0.0")
    with (folder / f"values_{parts.save}.pt").create() as writer:
        torch.save(parts.values, writer)  # type: ignore[arg-type]
    files[f"values_{parts.save}.pt"] = {"size": writer.size, "crc32": writer.crc32}
    with (folder / f"{_METADATA}_{parts.save}").create() as writer:
        writer.write(pickle.dumps(metadata))
    files[_METADATA] = {"size": writer.size, "crc32": writer.crc32}
    manifest = {"version": VERSION, "save": parts.save, "files": files}
    with (folder / MANIFEST).replace() as writer:
        writer.write(_signed(manifest))
    # torch wants this one name for every save, so it is taken only now. Readers look under both.
    (folder / f"{_METADATA}_{parts.save}").rename(folder / _METADATA)


def _signed(manifest: dict[str, Any]) -> bytes:
    return json.dumps({**manifest, "crc32": zlib.crc32(json.dumps(manifest).encode())}).encode()


def _clear(folder: Place) -> None:
    """Delete the files of every save but the committed one."""
    try:
        committed = _manifest(folder)["save"]
    except DamagedCheckpointError:
        committed = None
    for name in folder.names():
        if (match := _OURS.fullmatch(name)) and match[match.lastindex or 0] != committed:
            (folder / name).remove()


def is_ours(name: str) -> bool:
    """Whether a file of that name belongs to a sharded checkpoint."""
    return name in (MANIFEST, _METADATA) or name.endswith(".fabric-tmp") or bool(_OURS.fullmatch(name))


def _manifest(folder: Place) -> dict[str, Any]:
    if not (folder / MANIFEST).kind():
        raise IncompleteCheckpointError(
            f"{folder} is a folder with no {MANIFEST}: it is no checkpoint, or its save did not finish. "
            "For a folder of numbered checkpoints, use fabric.resume()."
        )
    data = (folder / MANIFEST).read()
    try:
        manifest = json.loads(data)
        del manifest["crc32"]
    except (ValueError, KeyError, TypeError):
        manifest = {}
    if isinstance(manifest.get("version"), int) and manifest["version"] > VERSION and _signed(manifest) == data:
        check_version(folder, manifest["version"])
    if _signed(manifest) != data or not all(map(is_ours, manifest["files"])):
        raise damaged(folder / MANIFEST, "its checksum does not match its contents")
    return manifest


def _file(folder: Place, manifest: dict[str, Any], name: str) -> Place:
    staged = folder / f"{_METADATA}_{manifest['save']}"
    place = staged if name == _METADATA and staged.kind() else folder / name
    if not place.kind():
        raise damaged(folder, f"its file {name} is missing")
    return place


def verify(folder: Place, rank: int = 0, ranks: int = 1) -> bool:
    """Raise if one of this rank's share of the files is damaged."""
    manifest = _manifest(folder)
    for name, sums in list(manifest["files"].items())[rank::ranks]:
        with _file(folder, manifest, name).open() as file:
            if checksum(file, sums["size"]) != sums["crc32"] or file.tell() != sums["size"] or file.read(1):
                raise damaged(folder / name, "its checksum does not match its contents")
    return True


class Stored:
    """A tensor in a folder. Indexing it reads the blocks that the index touches, and no others."""

    def __init__(self, folder: Place, record: Any, places: list[Any]) -> None:
        self._folder, self._blocks = folder, list(zip(record.chunks, places, strict=True))
        self.shape, self.dtype = record.size, record.properties.dtype

    def __getitem__(self, index: Any) -> Tensor:
        wanted = [range(size) for size in self.shape] if index is ... else [range(cut.start, cut.stop) for cut in index]
        result = torch.empty([len(span) for span in wanted], dtype=self.dtype, device="cpu")
        filled = 0
        for chunk, place in self._blocks:
            spans = zip(wanted, chunk.offsets, chunk.sizes, strict=True)
            shared = [(max(w.start, o), min(w.stop, o + size), w.start, o) for w, o, size in spans]
            if all(low < high for low, high, _, _ in shared):
                with (self._folder / place.relative_path).open() as file:
                    file.seek(place.offset)
                    block = torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True)
                part = block[tuple(slice(low - o, high - o) for low, high, _, o in shared)]
                result[tuple(slice(low - w, high - w) for low, high, w, _ in shared)] = part
                filled += part.numel()
        if filled != result.numel():
            raise damaged(self._folder, "its blocks do not cover a tensor")
        return result


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        ours = module == records.__name__ and name in _RECORDS
        torchs = module == "torch" and (name == "Size" or isinstance(getattr(torch, name, None), torch.dtype))
        if (
            ours
            or torchs
            or (module, name) in {(_StorageInfo.__module__, "_StorageInfo"), ("torch.serialization", "_get_layout")}
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds a foreign pickle, of {module}.{name}, and is refused")


_RECORDS = (
    "Metadata",
    "MetadataIndex",
    "TensorStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "_MEM_FORMAT_ENCODING",
)


def read(folder: Place, weights_only: bool) -> dict[str, Any]:
    """The tree, with a `Stored` for each tensor."""
    manifest = _manifest(folder)
    place = _file(folder, manifest, _METADATA)
    try:
        metadata = _RecordsOnly(io.BytesIO(place.read())).load()
        stored = {
            name: Stored(
                folder, record, [metadata.storage_data[records.MetadataIndex(name, c.offsets)] for c in record.chunks]
            )
            for name, record in metadata.state_dict_metadata.items()
        }
        if not {info.relative_path for info in metadata.storage_data.values()} <= manifest["files"].keys():
            raise ValueError("it names a file that the manifest does not")
    except (pickle.UnpicklingError, EOFError, AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
        raise damaged(place, str(error)) from None

    def resolve(node: Any) -> Any:
        if type(node) is dict and node.keys() == {_REFERENCE}:
            return stored[node[_REFERENCE]]
        items = tree.children(node)
        return node if items is None else tree.rebuild(node, [(key, resolve(value)) for key, value in items])

    return resolve(single_file.read(_file(folder, manifest, f"values_{manifest['save']}.pt"), weights_only, lazy=False))
