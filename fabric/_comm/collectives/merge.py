"""The rule by which `gather` merges one value from each rank into one."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import tree
from fabric.errors import MismatchError


def merge(values: list[Any], pad_value: float | None, path: tree.Path = ()) -> Any:
    """Concatenate tensors along axis 0, and lists. Merge other containers entry by entry. List anything else."""
    if all(isinstance(value, Tensor) for value in values):
        return _concatenate(values, pad_value, path)
    if all(isinstance(value, list) for value in values):
        return list(itertools.chain.from_iterable(values))
    children = [tree.children(value) for value in values]
    is_container = {items is not None for items in children}
    if len(is_container) > 1 or any(isinstance(value, Tensor | list) for value in values):
        raise _mismatch(path, [f"a {type(value).__name__}" for value in values], "Give the same kind on every rank.")
    if is_container == {False}:
        return values

    entries = [dict(items or ()) for items in children]
    # A rank that has nothing to give may give an empty dict.
    ranks = [rank for rank, value in enumerate(values) if entries[rank] or not isinstance(value, Mapping)] or [0]
    keys = entries[ranks[0]].keys()
    if any(entries[rank].keys() != keys for rank in ranks):
        raise _mismatch(path, [f"the keys {list(theirs)}" for theirs in entries], "Give the same keys on every rank.")
    merged = [(key, merge([entries[rank][key] for rank in ranks], pad_value, (*path, key))) for key in keys]
    return tree.rebuild(values[ranks[0]], merged)


def _concatenate(tensors: list[Tensor], pad_value: float | None, path: tree.Path) -> Tensor:
    # A rank that has no rows need not know the shape or dtype of the others'.
    parts = [torch.atleast_1d(tensor) for tensor in tensors if tensor.shape[:1] != (0,)] or tensors[:1]
    if len({(part.shape[1:], part.dtype) for part in parts}) == 1:
        return torch.cat(parts)
    found = [f"{tensor.dtype} of shape {list(tensor.shape)}" for tensor in tensors]
    if len({(part.dim(), part.dtype) for part in parts}) > 1:
        raise _mismatch(path, found, "Tensors need one dtype and one number of dimensions. Put others in a list.")
    if pad_value is None:
        fix = "Only axis 0 may differ in length. Pass pad_value= to pad the other axes, or put the tensors in a list."
        raise _mismatch(path, found, fix)
    widths = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return torch.cat([_padded(part, widths, pad_value) for part in parts])


def _padded(tensor: Tensor, widths: list[int], pad_value: float) -> Tensor:
    """The tensor, with `pad_value` added at the end of each axis after the first."""
    padded = tensor.new_full((len(tensor), *widths), pad_value)
    padded[tuple(slice(size) for size in tensor.shape)] = tensor
    return padded


def _mismatch(path: tree.Path, found: list[str], fix: str) -> MismatchError:
    ranks = [f"  rank {rank}: {what}" for rank, what in enumerate(found)]
    return MismatchError("\n".join([f"gather cannot concatenate {tree.show_path(path)}.", *ranks, fix]))
