"""The rule by which `gather` joins one value from each rank."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fabric._core import tree
from fabric.errors import MismatchError


def join(values: list[Any], path: tree.Path = ()) -> Any:
    """Tensors join along axis 0, lists by extension, other containers entry by entry, and the rest as a list."""
    if all(isinstance(value, Tensor) for value in values):
        # A rank with nothing to give need not know the others' shape or dtype.
        parts = [torch.atleast_1d(value) for value in values if value.shape[:1] != (0,)] or values[:1]
        if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
            found = [f"{value.dtype} of shape {list(value.shape)}" for value in values]
            raise _mismatch(path, found, "Tensors may differ along axis 0 alone; put others in a list.")
        return torch.cat(parts)
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    entries = [tree.children(value) for value in values]
    if any(isinstance(value, Tensor | list) for value in values) or len({items is None for items in entries}) > 1:
        raise _mismatch(path, [f"a {type(value).__name__}" for value in values], "Give the same kind on every rank.")
    if entries[0] is None:
        return values
    tables = [dict(items or ()) for items in entries]
    filled = [rank for rank, table in enumerate(tables) if table or not isinstance(values[rank], Mapping)] or [0]
    keys = tables[filled[0]].keys()
    if any(tables[rank].keys() != keys for rank in filled):
        raise _mismatch(path, [f"the keys {list(table)}" for table in tables], "Give the same keys on every rank.")
    joined = [(key, join([tables[rank][key] for rank in filled], (*path, key))) for key in keys]
    return tree.rebuild(values[filled[0]], joined)


def _mismatch(path: tree.Path, found: list[str], fix: str) -> MismatchError:
    ranks = "".join(f"\n  rank {rank}: {what}" for rank, what in enumerate(found))
    return MismatchError(f"gather cannot join {tree.show_path(path)}.{ranks}\n{fix}")
