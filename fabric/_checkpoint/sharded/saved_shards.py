"""Reading the shards of a folder's tensor. Each is a whole file of `torch.save`, within the file of its rank.

`torch.load` takes all of a shard, copies it twice, and unpickles in Python. But nearly every shard is a contiguous
tensor, whose bytes follow a short head. Where that head says so, the bytes go straight to their destination.
"""

import functools
import io
import pickle
import re
import struct
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format.joined_tensor import JoinedTensor
from fabric._checkpoint.format.lazy_tensor import LazyTensor, Region
from fabric._checkpoint.format.stored_tensor import OpenFile, StoredTensor
from fabric._checkpoint.sharded.shard_index import ShardLocation
from fabric._core.tensors import torch_private
from fabric._storage.paths import StoragePath, damaged
from fabric.errors import CheckpointError

_HEAD_BYTES = 2048
_ZIP_ENTRY = re.compile(rb"PK\x03\x04.{4}\0\0.{16}(.{4})[\w.-]+/(data\.pkl|byteorder|data/0)", re.DOTALL)
"""The header of an entry that is not compressed, with the lengths of its name and its padding."""
_STORAGES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.uint8: "ByteStorage",
}


def lazy_tensor(
    folder: StoragePath, shape: torch.Size, dtype: torch.dtype, locations: list[ShardLocation]
) -> LazyTensor:
    """The tensor that these shards make up."""
    parts = [(location.bounds, _SavedShard(folder, location, dtype)) for location in locations]
    return JoinedTensor(shape, dtype, parts, lambda: damaged(folder, "its shards do not cover a tensor"))


class _SavedShard(LazyTensor):
    def __init__(self, folder: StoragePath, location: ShardLocation, dtype: torch.dtype) -> None:
        self._folder, self._location = folder, location
        self.shape, self.dtype = torch.Size(location.bounds[1]), dtype

    @override
    def _fill(self, target: Tensor, index: Region) -> None:
        _, name, start, length = self._location
        place = self._folder / name
        if place.local:  # a server would be asked twice
            file = OpenFile(place)
            offset = _start_of_values(bytes(file.read(start, min(length, _HEAD_BYTES))), self.shape, self.dtype)
            if offset is not None and offset + self.shape.numel() * self.dtype.itemsize <= length:
                StoredTensor(file, start + offset, self.shape, self.dtype).read_into(target, index)
                return
        target.copy_(_load(place, start, length)[index])


def _start_of_values(head: bytes, shape: torch.Size, dtype: torch.dtype) -> int | None:
    """Where the values begin, if this is the head of a plain, contiguous tensor of that shape and dtype."""
    starts: dict[bytes, int] = {}
    for entry in _ZIP_ENTRY.finditer(head):
        starts.setdefault(entry[2], entry.end(1) + sum(struct.unpack("<HH", entry[1])))
    if len(starts) < 3 or not head.startswith(b"little", starts[b"byteorder"]):
        return None
    try:
        (_, kind, key, _, count), *geometry, _, _ = _OutlineUnpickler(io.BytesIO(head[starts[b"data.pkl"] :])).load()
    except Exception:  # torch.load reads it, or says what is wrong
        return None
    is_plain = (kind, key, count, geometry) == (_STORAGES.get(dtype, ()), "0", shape.numel(), _contiguous(shape))
    return starts[b"data/0"] if is_plain else None


@functools.lru_cache(maxsize=256)
def _contiguous(shape: torch.Size) -> list[Any]:
    """The offset, sizes and strides of a contiguous tensor."""
    return [0, tuple(shape), tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))]


class _OutlineUnpickler(pickle.Unpickler):
    """Gives the arguments from which torch would build a tensor, and runs none of the code that the pickle names."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES.values():
            return name
        if (module, name) in (torch_private.TENSOR_IN_PICKLE, ("collections", "OrderedDict")):
            return lambda *arguments: arguments
        raise pickle.UnpicklingError(name)

    @override
    def persistent_load(self, storage: Any) -> Any:
        return storage


def _load(file: StoragePath, start: int, length: int) -> Tensor:
    data = io.BytesIO(file.read(start, length))
    try:
        return torch.load(data, "cpu", weights_only=True, mmap=False)
    except MemoryError:
        raise
    except Exception as error:
        if unknown := re.search(r"GLOBAL ([\w.]+)", str(error)):  # not damage, so `resume` must not pass over it
            raise CheckpointError(
                f"{file} holds no plain tensor at byte {start}, but a {unknown[1]}, which is not unpickled. "
                "Load it with the versions of torch and fabric that saved it."
            ) from None
        raise damaged(file, f"it holds no plain tensor at byte {start}") from None
