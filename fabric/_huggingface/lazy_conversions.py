"""Lazy tensors that can be stacked, joined, split and transposed while they stay on disk.

transformers' converters are run on these in place of the values. A region of a result then reads only the regions of
the sources that it is made from, so a rank reads only its own part of experts that are published one by one.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.format.joined_tensor import JoinedTensor
from fabric._checkpoint.format.lazy_tensor import LazyTensor, Region
from fabric._core.tensors import shards

OPERATIONS = frozenset({"MergeModulelist", "Concatenate", "Chunk", "Transpose"})
"""The names of transformers' operations that need nothing else."""


class Rearranged(LazyTensor):
    """Takes `torch.stack`, `cat`, `chunk` and `transpose`. `fill(target, index)` reads one region."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, fill: Callable[[Tensor, Region], None]) -> None:
        self.shape, self.dtype, self._fill_region = torch.Size(shape), dtype, fill

    @classmethod
    def of(cls, saved: Any) -> "Rearranged":
        """A lazy or mapped tensor as it is."""
        return cls(saved.shape, saved.dtype, lambda target, index: shards.read_into(target, saved, index))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazily = _FUNCTIONS.get(function)
        return NotImplemented if lazily is None else lazily(*args, **(kwargs or {}))

    def contiguous(self) -> "Rearranged":
        """What is read from it is contiguous anyway."""
        return self

    @override
    def _fill(self, target: Tensor, index: Region) -> None:
        self._fill_region(target, index)


def _with(items: Sequence[Any], dim: int, *instead: Any) -> tuple[Any, ...]:
    return (*items[:dim], *instead, *items[dim + 1 :])


def _common_dtype(parts: Sequence[Rearranged]) -> torch.dtype:
    return reduce(torch.promote_types, {part.dtype for part in parts})


def _check_shapes(parts: Sequence[Rearranged], compared: Callable[[torch.Size], Any]) -> None:
    for part in parts:
        if compared(part.shape) != compared(parts[0].shape):
            raise ValueError(f"the shapes {list(parts[0].shape)} and {list(part.shape)} do not fit together")


def _stack(tensors: Sequence[Rearranged], dim: int = 0) -> Rearranged:
    parts, shape = list(tensors), tensors[0].shape
    dim = range(len(shape) + 1)[dim]
    _check_shapes(parts, tuple)

    def fill(target: Tensor, index: Region) -> None:
        for position, part in enumerate(parts[index[dim]]):
            part.read_into(target.select(dim, position), _with(index, dim))

    return Rearranged((*shape[:dim], len(parts), *shape[dim:]), _common_dtype(parts), fill)


def _cat(tensors: Sequence[Rearranged], dim: int = 0) -> Rearranged:
    shape = tensors[0].shape
    dim = range(len(shape))[dim]
    _check_shapes(tensors, lambda other: (len(other), _with(other, dim)))
    parts, size = [], 0
    for part in tensors:
        parts.append(((_with([0] * len(shape), dim, size), tuple(part.shape)), part))
        size += part.shape[dim]
    return Rearranged.of(JoinedTensor(torch.Size(_with(shape, dim, size)), _common_dtype(tensors), parts))


def _chunk(whole: Rearranged, chunks: int, dim: int = 0) -> list[Rearranged]:
    dim = range(len(whole.shape))[dim]
    total = whole.shape[dim]
    size = -(-total // chunks)

    def part(start: int) -> Rearranged:
        def fill(target: Tensor, index: Region) -> None:
            whole.read_into(target, _with(index, dim, slice(start + index[dim].start, start + index[dim].stop)))

        return Rearranged(_with(whole.shape, dim, min(size, total - start)), whole.dtype, fill)

    return [part(start) for start in range(0, total, size)]


def _transpose(source: Rearranged, dim0: int, dim1: int) -> Rearranged:
    def swapped(items: Sequence[Any]) -> tuple[Any, ...]:
        result = list(items)
        result[dim0], result[dim1] = items[dim1], items[dim0]
        return tuple(result)

    def fill(target: Tensor, index: Region) -> None:
        source.read_into(target.transpose(dim0, dim1), swapped(index))

    return Rearranged(swapped(source.shape), source.dtype, fill)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.chunk: _chunk,
    torch.transpose: _transpose,
}
