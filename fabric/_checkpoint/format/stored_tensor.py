"""A tensor whose bytes lie in a file in row-major order, of which any region can be read alone."""

import itertools
import math
import os
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format.lazy_tensor import LazyTensor, Region
from fabric._core.tensors.flat import as_bytes
from fabric._storage.paths import StoragePath, damaged, wrap_errors
from fabric.errors import CheckpointError

_LOCAL_BLOCK, _REMOTE_BLOCK = 2**22, 2**26
"""The most bytes in one read, unless they go straight to their destination. A request to a server takes longer."""
_LOCAL_ROW, _REMOTE_ROW = 2**7, 2**23
"""A row of fewer bytes is read in full, together with its neighbours, even if only a part of it is wanted."""


class OpenFile:
    """A local file stays open, so its tensors can be read even after it has been deleted or replaced."""

    def __init__(self, place: StoragePath) -> None:
        self._place = place
        self.block_size, self.short_row = (_LOCAL_BLOCK, _LOCAL_ROW) if place.local else (_REMOTE_BLOCK, _REMOTE_ROW)
        self._handle: Any = None
        if place.local:
            self._handle = place.open(buffering=0)
            weakref.finalize(self, self._handle.close)

    def read(self, start: int, length: int) -> bytearray:
        """So many bytes, which the file must have."""
        data = bytearray(length)
        self.read_into(memoryview(data), start)
        return data

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill the buffer. Several threads may do so at once."""
        try:
            while buffer:
                count = self._read_some(buffer, start)
                if not count:
                    raise damaged(self._place, f"it ends at byte {start}, so it has changed since it was opened")
                buffer, start = buffer[count:], start + count
        except Exception:
            with wrap_errors("read", self._place):  # entering it takes longer than reading a row
                raise

    def _read_some(self, buffer: memoryview, start: int) -> int:
        if self._handle is not None:
            return os.preadv(self._handle.fileno(), [buffer[: 2**30]], start)
        length = min(len(buffer), self.block_size)
        data = self._place.read(start, length)
        if len(data) > length:
            raise CheckpointError(f"The server of {self._place} sends only whole files. Download it first.")
        buffer[: len(data)] = data
        return len(data)


class StoredTensor(LazyTensor):
    """The tensor that begins at byte `start` of a file."""

    def __init__(self, file: OpenFile, start: int, shape: torch.Size, dtype: torch.dtype) -> None:
        self._file, self.start = file, start
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize

    def checksum(self, first: int) -> int:
        """The CRC-32 of its bytes, continued from the value `first`."""
        buffer = memoryview(bytearray(min(self.nbytes, self._file.block_size)))
        for offset in range(0, self.nbytes, self._file.block_size):
            block = buffer[: self.nbytes - offset]
            self._file.read_into(block, self.start + offset)
            first = zlib.crc32(block, first)
        return first

    @override
    def _fill(self, target: Tensor, index: Region) -> None:
        fits = target.is_cpu and target.dtype == self.dtype and target.is_contiguous()
        if fits and target.shape == self.shape:
            self._file.read_into(as_bytes(target).numpy().data, self.start)
            return
        if not self.shape:
            StoredTensor(self._file, self.start, torch.Size([1]), self.dtype)._fill(target.view(1), (slice(0, 1),))
            return
        wider = self._with_whole_short_rows(index)
        if fits and wider == index:
            self._read_region(target, index)
            return
        row_shape = [span.stop - span.start for span in wider[1:]]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        rows_per_block = min(len(target), max(1, self._file.block_size // row_bytes))
        buffer = torch.empty((rows_per_block, *row_shape), dtype=self.dtype, device="cpu")
        wanted = tuple(slice(None) if span == read else span for span, read in zip(index, wider, strict=True))
        for first in range(0, len(target), rows_per_block):
            block, start = buffer[: len(target) - first], index[0].start + first
            self._read_region(block, (slice(start, start + len(block)), *wider[1:]))
            target[first : first + len(block)].copy_(block[wanted])

    def _with_whole_short_rows(self, index: Region) -> Region:
        wider = list(index)
        for dim in range(1, len(index)):
            if math.prod(self.shape[dim:]) * self.dtype.itemsize < self._file.short_row:
                wider[dim] = slice(0, self.shape[dim])
        return tuple(wider)

    def _read_region(self, target: Tensor, index: Region) -> None:
        """Fill a contiguous CPU tensor of this dtype, with one read for each unbroken run of the region's bytes."""
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(index))]
        last_cut = max((dim for dim, size in enumerate(target.shape) if size != self.shape[dim]), default=0)
        start = self.start + index[last_cut].start * strides[last_cut]
        length = target.size(last_cut) * strides[last_cut]
        outer = [range(index[d].start * strides[d], index[d].stop * strides[d], strides[d]) for d in range(last_cut)]
        data = as_bytes(target).numpy().data
        for run, offsets in enumerate(itertools.product(*outer)):
            self._file.read_into(data[run * length : (run + 1) * length], start + sum(offsets))
