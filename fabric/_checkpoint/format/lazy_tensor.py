"""A tensor of a sharded checkpoint that is still on disk, and is read in part or in full when it is indexed."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabric._checkpoint.format.tensors import UnreadTensor
from fabric._core.tensors import shards
from fabric._storage.paths import StoragePath, damaged
from fabric.errors import CheckpointError

StoredShard = tuple[shards.ShardBounds, StoragePath, int, int]
"""A shard's bounds in its tensor, its file, and the start and length of its bytes there."""


class LazyTensor(UnreadTensor):
    """Takes `[...]` or one slice for each dimension, and reads only the shards that overlap the index."""

    def __init__(self, folder: StoragePath, shape: torch.Size, dtype: torch.dtype, stored: list[StoredShard]) -> None:
        self._folder, self._stored = folder, stored
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, index: Any) -> Tensor:
        wanted = [slice(0, size) for size in self.shape] if index is ... else index
        result = torch.empty([span.stop - span.start for span in wanted], dtype=self.dtype, device="cpu")
        overlaps = _overlaps(self._stored, wanted)
        if _elements(overlaps) != result.numel():
            raise damaged(self._folder, "its shards do not cover a tensor")
        for (bounds, file, start, length), overlap in overlaps:
            part = _read_shard(file, start, length)[_relative(overlap, shards.slices(bounds))]
            result[_relative(overlap, wanted)] = part
        return result

    def read_into(self, target: Tensor, index: tuple[slice, ...]) -> None:
        """Fill `target`, of any dtype and on any device, with one region."""
        target.copy_(self[index])


def _overlaps(stored: list[StoredShard], wanted: Sequence[slice]) -> list[tuple[StoredShard, list[slice]]]:
    """The shards that hold a part of a region, each with that part."""
    found = []
    for shard in stored:
        held = shards.slices(shard[0])
        overlap = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, held, strict=True)]
        if all(span.start < span.stop for span in overlap):
            found.append((shard, overlap))
    return found


def _elements(overlaps: list[tuple[StoredShard, list[slice]]]) -> int:
    return sum(math.prod(span.stop - span.start for span in overlap) for _, overlap in overlaps)


def _relative(inner: Sequence[slice], outer: Sequence[slice]) -> tuple[slice, ...]:
    """The index that selects the region `inner` from a tensor that holds the region `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def _read_shard(file: StoragePath, start: int, length: int) -> Tensor:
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


def is_tensor(leaf: Any) -> bool:
    """Whether a leaf of a checkpoint's tree is a tensor, or stands for one."""
    return isinstance(leaf, Tensor | LazyTensor)
