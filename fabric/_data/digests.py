"""Short digests of samples and batches, which are equal on two ranks if the data is."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from fabric._core import tree

_MAX_FIELDS = 64
_ROWS_COUNTED = 16


class Field(NamedTuple):
    """One entry of some batches, such as their images or their labels."""

    digest: str | None
    """None if the data cannot be read, like an open file."""
    distinct_rows: int
    """An entry that is the same in all rows, like a mask of ones, says nothing about which samples these are."""
    is_floating_point: bool


class _ByValue(pickle.Pickler):
    """Writes only what objects hold: not their addresses, devices or strides, nor the order of a set."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or an object that occurs twice would differ from two equal ones

    @override
    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            values = obj.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            return str(obj.dtype), list(obj.shape), values.view(torch.uint8).numpy().tobytes()
        if isinstance(obj, np.ndarray):
            return str(obj.dtype), obj.shape, obj.tolist() if obj.dtype.hasobject else obj.tobytes()
        if isinstance(obj, set | frozenset):
            return sorted(str(digest(item)) for item in obj)
        return None


def digest(value: Any) -> str | None:
    """A digest of any nesting of tensors, arrays, text and objects, or None if it cannot be pickled."""
    file = io.BytesIO()
    try:
        _ByValue(file).dump(value)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
    return hashlib.blake2b(file.getbuffer(), digest_size=8).hexdigest()


def fields(batches: Sequence[Any], are_batched: bool) -> list[Field]:
    """A field for each entry of the batches, if they are dicts, tuples or the like. Otherwise one for all of them."""
    entries = [[value for _, value in tree.children(batch) or ()] for batch in batches]
    counts = set(map(len, entries))
    has_fields = len(counts) == 1 and 0 < min(counts) <= _MAX_FIELDS
    columns = zip(*entries, strict=True) if has_fields else [batches]
    return [_field(list(column), are_batched) for column in columns]


def _field(values: list[Any], are_batched: bool) -> Field:
    rows = [row for value in values for row in (_rows(value) if are_batched else [value])]
    leaves = (leaf for _, leaf in tree.leaves(values))
    is_floating_point = any(isinstance(leaf, float) or "float" in str(getattr(leaf, "dtype", "")) for leaf in leaves)
    return Field(digest(values), len(set(map(digest, rows[:_ROWS_COUNTED]))), is_floating_point)


def _rows(value: Any) -> Any:
    has_rows = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    return value[:_ROWS_COUNTED] if has_rows and not getattr(value, "is_sparse", False) else [value]


def are_same_samples(first: Sequence[Field], second: Sequence[Field], distinct_rows: int) -> bool:
    """Whether two ranks have the same samples, which they may have augmented in their own ways.

    They do if all fields are equal, or if one is that has so many distinct rows, like labels or names.
    """
    equal = [ours for ours, theirs in zip(first, second, strict=False) if ours.digest == theirs.digest]
    return len(equal) == len(first) == len(second) or any(field.distinct_rows >= distinct_rows for field in equal)
