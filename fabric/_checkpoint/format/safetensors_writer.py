"""Writing a safetensors file one tensor at a time.

The safetensors package needs all of a file's tensors in memory, and writes only to a local path. The format is simple:
the length of a JSON header, that header with each tensor's dtype, shape and range of bytes, and then those bytes. So
the header is written from the shapes alone, and each tensor follows as soon as it has been gathered. Last, the tensors'
checksums are filled into the header.
"""

import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.format.lazy_tensor import is_tensor
from fabric._checkpoint.format.safetensors_file import CHECKSUMS, DTYPES, first_checksum
from fabric._core.tensors import shards
from fabric._core.tensors.flat import as_bytes
from fabric._core.tensors.torch_private import inner_tensors
from fabric._storage.checksums import Writer
from fabric._storage.paths import StoragePath
from fabric.errors import UsageError

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 8


def outline_of(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """A meta tensor for each of these, which may be DTensors or still on disk. Raises if a file cannot hold one."""
    for name, value in weights.items():
        if what := _why_not_storable(value):
            raise UsageError(f"{name!r} is {what}, which a safetensors file cannot hold.")
    return {name: torch.empty(value.shape, dtype=value.dtype, device="meta") for name, value in weights.items()}


def _why_not_storable(value: Any) -> str | None:
    if not is_tensor(value):
        return f"a {type(value).__name__}"
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            return "a sparse tensor"
        if nn.parameter.is_lazy(value):
            return "a lazy parameter with no values yet"
        if inner_tensors(local := shards.to_local(value))[0] is not local:
            return f"a {type(local).__name__}"
    return None if value.dtype in DTYPE_NAMES else f"a tensor of {value.dtype}"


def in_file_order(outline: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest dtypes first. The format allows no gaps, and in this order every tensor is aligned without them."""
    return dict(sorted(outline.items(), key=lambda item: -item[1].element_size()))


def write(
    place: StoragePath,
    writer: Writer,
    outline: Mapping[str, Tensor],
    values: Iterator[Tensor],
    metadata: Mapping[str, str],
) -> None:
    """Write the new file `place`. `outline` has a meta tensor for each CPU tensor of `values`, in the same order."""
    if place.local and place.can_replace():
        _write_seekable(writer.file, outline, values, metadata)
        return
    with tempfile.TemporaryFile() as copy:  # an upload, also through a mounted bucket, cannot go back to its header
        _write_seekable(copy, outline, values, metadata)
        copy.seek(0)
        shutil.copyfileobj(copy, writer)


def _write_seekable(
    file: IO[bytes], outline: Mapping[str, Tensor], values: Iterator[Tensor], metadata: Mapping[str, str]
) -> None:
    checksums = dict.fromkeys(sorted(outline), 0)
    file.write(_header(outline, metadata, checksums))
    for name, entry in outline.items():
        checksums[name] = _append(file, next(values), first_checksum(name, entry.dtype, entry.shape))
    file.seek(0)
    file.write(_header(outline, metadata, checksums))


def _header(outline: Mapping[str, Tensor], metadata: Mapping[str, str], checksums: Mapping[str, int]) -> bytes:
    """The start of the file. Its length does not depend on the checksums' values."""
    digits = "".join(f"{checksum:08x}" for checksum in checksums.values())
    header: dict[str, object] = {"__metadata__": {**metadata, "format": "pt", CHECKSUMS: digits}}
    start = 0
    for name, tensor in outline.items():
        end = start + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def _append(file: IO[bytes], tensor: Tensor, checksum: int) -> int:
    """Write a tensor's bytes, and return `checksum` continued over them."""
    if not tensor.numel():
        return checksum
    data = as_bytes(tensor.detach().resolve_conj().resolve_neg().contiguous()).numpy().data
    file.write(data)
    return zlib.crc32(data, checksum)
