"""Telling whether two ranks have the same samples, which each may have augmented in its own way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fabric._core.tensors import tree
from fabric._data.reading.digests import digest

_MAX_FIELDS = 64
_ROWS_COUNTED = 16


class Field(NamedTuple):
    """One entry of some batches, such as their images or their labels."""

    digest: str | None
    """None if the data cannot be read, like an open file."""
    distinct_rows: int
    """An entry that is the same in all rows, like a mask of ones, says nothing about which samples these are."""
    is_floating_point: bool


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
