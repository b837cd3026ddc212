"""Reading a safetensors file piece by piece, from any file system.

The file is the length of its header, the header as JSON, and then each tensor's bytes in row-major order. Opening it
reads and checks only the header. The safetensors package is not used here: it takes no URL, and for a slice of a tensor
it either maps the file, whose pages then count as memory of the process, or reads the whole tensor.
"""

import json
import math
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format.lazy_tensor import LazyTensor
from fabric._core.tensors.flat import as_bytes
from fabric._storage.paths import StoragePath, damaged, wrap_errors
from fabric.errors import CheckpointError

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
"""By their names in a header."""
CHECKSUMS = "fabric_crc32"
"""The key of the metadata that has eight hex digits for each tensor, in the order of their names."""
_MAX_HEADER = 2**25
_LOCAL_BLOCK, _REMOTE_BLOCK = 2**22, 2**26
"""The most bytes in one read, unless they go straight to their destination. A request to a server takes longer."""


def open_tensors(place: StoragePath) -> dict[str, "StoredTensor"]:
    """The file's tensors, still on disk."""
    return open_with_metadata(place)[0]


def open_with_metadata(place: StoragePath) -> tuple[dict[str, "StoredTensor"], dict[str, str]]:
    """The file's tensors, still on disk, and the strings that its writer has added."""
    file, size = _File(place), place.size()
    length = int.from_bytes(file.read(0, 8), "little") if size >= 8 else 0
    if length > _MAX_HEADER:
        raise damaged(place, f"its header has {length:,} bytes, and the limit is {_MAX_HEADER:,}")
    if 8 + length > size:
        raise damaged(place, "it is truncated, and ends within its header")
    text = file.read(8, length)
    try:
        header = json.loads(text)
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors = {name: _stored_tensor(file, 8 + length, entry) for name, entry in header.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(place, f"its header cannot be understood ({type(error).__name__}: {error})") from None
    end = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if tensor.start != end:
            raise damaged(place, f"its tensor {name!r} {'overlaps another' if tensor.start < end else 'follows a gap'}")
        end += tensor.nbytes
    if end != size:
        how = "truncated" if size < end else "too long"
        raise damaged(place, f"it is {how}, with {size} bytes where its header says {end}")
    return tensors, metadata


def _stored_tensor(file: "_File", data_start: int, entry: dict[str, Any]) -> "StoredTensor":
    begin, end = entry["data_offsets"]
    tensor = StoredTensor(file, data_start + begin, torch.Size(entry["shape"]), DTYPES[entry["dtype"]])
    if type(begin) is not int or min(tensor.shape, default=0) < 0 or end - begin != tensor.nbytes:
        raise ValueError(f"the bytes {begin} to {end} do not fit a tensor of shape {list(tensor.shape)}")
    return tensor


def verify(place: StoragePath) -> bool:
    """Raise if the file is damaged. Returns whether it has checksums, as only those that fabric has written do."""
    tensors, metadata = open_with_metadata(place)
    if CHECKSUMS not in metadata:
        return False
    digits = str(metadata[CHECKSUMS])
    for number, (name, tensor) in enumerate(sorted(tensors.items())):
        if f"{tensor.checksum(name):08x}" != digits[8 * number : 8 * (number + 1)]:
            raise damaged(place, f"the checksum of its tensor {name!r} does not match")
    return True


def first_checksum(name: str, dtype: torch.dtype, shape: torch.Size) -> int:
    """The value that a tensor's CRC-32 starts from, so that it covers the tensor's entry in the header too."""
    return zlib.crc32(json.dumps([name, str(dtype), list(shape)]).encode())


class _File:
    """A local file stays open, so its tensors can be read even after it has been deleted or replaced."""

    def __init__(self, place: StoragePath) -> None:
        self._place = place
        self.block_size = _LOCAL_BLOCK if place.local else _REMOTE_BLOCK
        self._handle: Any = None
        if place.local:
            self._handle = place.open(buffering=0)
            weakref.finalize(self, self._handle.close)

    def read(self, start: int, length: int) -> bytearray:
        data = bytearray(length)
        self.read_into(memoryview(data), start)
        return data

    def read_into(self, buffer: memoryview, start: int) -> None:
        with wrap_errors("read", self._place):
            while buffer:
                count = self._read_some(buffer, start)
                if not count:
                    raise damaged(self._place, f"it ends at byte {start}, so it has changed since it was opened")
                buffer, start = buffer[count:], start + count

    def _read_some(self, buffer: memoryview, start: int) -> int:
        if self._handle is not None:
            self._handle.seek(start)
            return self._handle.readinto(buffer) or 0
        length = min(len(buffer), self.block_size)
        data = self._place.read(start, length)
        if len(data) > length:
            raise CheckpointError(f"The server of {self._place} sends only whole files. Download it first.")
        buffer[: len(data)] = data
        return len(data)


class StoredTensor(LazyTensor):
    """One tensor of a safetensors file. Of its bytes, only the rows that are asked for are read."""

    def __init__(self, file: _File, start: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self._file, self.start = file, start
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize

    def checksum(self, name: str) -> int:
        """The CRC-32 of the tensor, if it has this name."""
        checksum = first_checksum(name, self.dtype, self.shape)
        buffer = memoryview(bytearray(min(self.nbytes, self._file.block_size)))
        for offset in range(0, self.nbytes, self._file.block_size):
            block = buffer[: self.nbytes - offset]
            self._file.read_into(block, self.start + offset)
            checksum = zlib.crc32(block, checksum)
        return checksum

    @override
    def __getitem__(self, index: Any) -> Tensor:
        wanted = tuple(slice(0, size) for size in self.shape) if index is ... else tuple(index)
        result = torch.empty([span.stop - span.start for span in wanted], dtype=self.dtype, device="cpu")
        self.read_into(result, wanted)
        return result

    @override
    def read_into(self, target: Tensor, index: tuple[slice, ...]) -> None:
        if target.numel() == 0:
            return
        if not self.shape:
            target, index = target.view(1), (slice(0, 1),)
        if target.device.type == "xla":  # where each write to a part would be an operation of the graph
            target.copy_(self[index])
            return
        rows, row_shape = index[0], self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        if target.is_cpu and target.dtype == self.dtype and target.is_contiguous() and target.shape[1:] == row_shape:
            self._read_bytes(target, rows.start * row_bytes)
            return
        rows_per_block = min(len(target), max(1, self._file.block_size // row_bytes))
        buffer = torch.empty((rows_per_block, *row_shape), dtype=self.dtype, device="cpu")
        for first in range(0, len(target), rows_per_block):
            block = buffer[: len(target) - first]
            self._read_bytes(block, (rows.start + first) * row_bytes)
            target[first : first + len(block)].copy_(block[(slice(None), *index[1:])])

    def _read_bytes(self, target: Tensor, offset: int) -> None:
        self._file.read_into(as_bytes(target).numpy().data, self.start + offset)
