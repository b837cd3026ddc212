"""Reading a safetensors file piece by piece, from any file system.

The file is the length of its header, the header as JSON, and then each tensor's bytes in row-major order. Opening it
reads and checks only the header. The safetensors package is not used here: it takes no URL, and for a slice of a tensor
it either maps the file, whose pages then count as memory of the process, or reads the whole tensor.
"""

import json
import zlib
from typing import Any

import torch

from fabric._checkpoint.format import verifying
from fabric._checkpoint.format.stored_tensor import OpenFile, StoredTensor
from fabric._storage.paths import StoragePath, damaged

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


def open_tensors(place: StoragePath) -> dict[str, StoredTensor]:
    """The file's tensors, still on disk."""
    return open_with_metadata(place)[0]


def open_with_metadata(place: StoragePath) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The file's tensors, still on disk, and the strings that its writer has added."""
    file, size = OpenFile(place), place.size()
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


def _stored_tensor(file: OpenFile, data_start: int, entry: dict[str, Any]) -> StoredTensor:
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
    digits, names = str(metadata[CHECKSUMS]), sorted(tensors)

    def checksum(name: str) -> int:
        return tensors[name].checksum(first_checksum(name, tensors[name].dtype, tensors[name].shape))

    sums = verifying.checksums(place, checksum, names, lambda name: tensors[name].nbytes)
    for number, name in enumerate(names):
        if f"{sums[number]:08x}" != digits[8 * number : 8 * (number + 1)]:
            raise damaged(place, f"the checksum of its tensor {name!r} does not match")
    return True


def first_checksum(name: str, dtype: torch.dtype, shape: torch.Size) -> int:
    """The value that a tensor's CRC-32 starts from, so that it covers the tensor's entry in the header too."""
    return zlib.crc32(json.dumps([name, str(dtype), list(shape)]).encode())
