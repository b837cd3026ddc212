"""A lazy tensor that is made of parts, of which only those are read that overlap what is asked for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format.lazy_tensor import LazyTensor, Region
from fabric._core.tensors import shards


class JoinedTensor(LazyTensor):
    """Each part is a lazy tensor or a plain one, and comes with its bounds in the whole."""

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        parts: list[tuple[shards.ShardBounds, Any]],
        not_covered: Callable[[], Exception] = ValueError,
    ) -> None:
        """`not_covered` makes the error for a region that the parts do not fill."""
        self.shape, self.dtype = shape, dtype
        self._parts, self._not_covered = parts, not_covered

    @override
    def _fill(self, target: Tensor, index: Region) -> None:
        overlaps = []
        for bounds, part in self._parts:
            held = shards.slices(bounds)
            overlap = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(index, held, strict=True)]
            if all(span.start < span.stop for span in overlap):
                overlaps.append((part, held, overlap))
        if sum(math.prod(span.stop - span.start for span in overlap) for *_, overlap in overlaps) != target.numel():
            raise self._not_covered()
        for part, held, overlap in overlaps:
            shards.read_into(target[_relative(overlap, index)], part, _relative(overlap, held))


def _relative(inner: Sequence[slice], outer: Sequence[slice]) -> Region:
    """The index that selects the region `inner` from a tensor that holds the region `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
