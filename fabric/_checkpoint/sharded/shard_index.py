"""The `.metadata` file of a sharded checkpoint: which shards each tensor has, and where their bytes are.

It is a pickle of torch.distributed.checkpoint's record classes, so that torch's own reader can use it. Some of those
classes are private, and may move. Reading therefore imports none of them: each of torch's names in the pickle becomes
a `_Record`, which only holds fields. That also means that reading runs no code from the file.
"""

import pickle
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from fabric._core.tensors import shards, torch_private
from fabric._storage.paths import StoragePath
from fabric.errors import CheckpointError


class TensorInfo(NamedTuple):
    """A tensor of the checkpoint."""

    shape: torch.Size
    dtype: torch.dtype
    path: tuple[str, ...]
    stored_as: str
    """The name under which its shards are written. For tied weights, that is the first one's."""


class ShardLocation(NamedTuple):
    """A shard, and where its bytes are."""

    bounds: shards.ShardBounds
    file: str
    start: int
    length: int


Index = dict[str, tuple[torch.Size, torch.dtype, list[ShardLocation]]]
"""Each tensor's shape, dtype and shards, by name."""


class Contents(NamedTuple):
    """All that the file says. Only folders that torch itself has written have `values`."""

    tensors: Index
    values: dict[str, ShardLocation]
    """Where each entry that is no tensor is pickled."""
    paths: dict[str, tuple[str | int, ...]]
    """Where each entry lies in the saved state."""


def dumps(tensors: dict[str, TensorInfo], locations: dict[str, list[ShardLocation]]) -> bytes:
    """The contents of the file."""
    from torch.distributed.checkpoint import metadata as records  # slow to import

    metadata = records.Metadata({}, {}, {}, version="1.0.0")
    for name, info in tensors.items():
        chunks = []
        for (offsets, sizes), file, start, length in locations.get(info.stored_as, ()):
            if all(sizes) or not info.shape.numel():  # an empty shard can have the offsets of another
                chunks.append(records.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
                storage_info = torch_private.checkpoint_storage_info(file, start, length)
                metadata.storage_data[records.MetadataIndex(name, offsets)] = storage_info
        properties = records.TensorProperties(info.dtype)
        metadata.state_dict_metadata[name] = records.TensorStorageMetadata(properties, info.shape, chunks)
        metadata.planner_data[name] = info.path
    return pickle.dumps(metadata)


def read(place: StoragePath) -> Contents:
    """Read the file, whether fabric or torch has written it."""
    with place.open() as file:
        metadata = _RecordUnpickler(file).load()
    storage = {
        (key.fqn, tuple(getattr(key, "offset", None) or ())): info for key, info in metadata.storage_data.items()
    }

    def locate(name: str, offsets: Any = (), sizes: Any = ()) -> ShardLocation:
        info = storage[name, tuple(offsets)]
        if getattr(info, "transform_descriptors", None):
            raise CheckpointError(f"{name!r} was written with the extensions {info.transform_descriptors}")
        return ShardLocation((tuple(offsets), tuple(sizes)), info.relative_path, info.offset, info.length)

    tensors, values = {}, {}
    for name, record in metadata.state_dict_metadata.items():
        if not hasattr(record, "chunks"):
            values[name] = locate(name)
            continue
        locations = [locate(name, chunk.offsets, chunk.sizes) for chunk in record.chunks]
        (dtype,) = [value for value in vars(record.properties).values() if isinstance(value, torch.dtype)]
        tensors[name] = record.size, dtype, locations
    return Contents(tensors, values, getattr(metadata, "planner_data", None) or {})


class _Record:
    """Stands in for any class or function of torch's."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, dict):  # TensorProperties pickles its fields as a tuple
            state = {f"field_{position}": value for position, value in enumerate(state)}
        vars(self).update(state)


class _RecordUnpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        # torch records the folder as a path. Some versions of Python pickle an enum's member as a call of getattr.
        if module.partition(".")[0] in ("torch", "pathlib") or (module, name) == ("builtins", "getattr"):
            return type("Record", (_Record,), {})  # a class of its own, since a pickle can set a class's attributes
        raise CheckpointError(f"it holds a foreign pickle, of {module}.{name}, which is refused")
