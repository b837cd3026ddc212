"""Walking nested dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fabric.errors import UsageError

Path = tuple[Any, ...]
"""The keys and indices that lead from the root to a leaf."""

MAX_DEPTH = 100
"""How deeply containers may be nested. A container that holds itself reaches this before Python's recursion limit."""

SCALAR_TYPES = frozenset((int, float, bool, str, bytes, type(None)))


def holds_only_scalars(node: Any) -> bool:
    """Whether this is a list or tuple of numbers and text, such as token ids, which a search for tensors can skip."""
    if type(node) not in (list, tuple) or torch.compiler.is_compiling():
        return False
    return SCALAR_TYPES.issuperset(map(type, node))


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """A container's (key, value) pairs, or None for a leaf."""
    if type(node) is dict:
        return list(node.items())
    if isinstance(node, Tensor):
        return None
    if isinstance(node, (list, tuple)):  # not a union, which the compiler of torch 2.9 cannot trace
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def check_depth(path: Path) -> None:
    """Raise if a container at this path is nested too deeply."""
    if len(path) >= MAX_DEPTH:
        raise UsageError(
            f"{show_path(path[:6])}... is nested more than {MAX_DEPTH} levels deep, so it probably refers back to a "
            "container that holds it. fabric looks for tensors in every dict, list, tuple and dataclass. Leave the "
            "back reference out, or keep it in an object of another class."
        )


def rebuild(node: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container like `node` that holds `items`. Subclasses keep their type and attributes."""
    if type(node) is dict:
        return dict(items)
    if type(node) is list or isinstance(node, tuple):
        values = [value for _, value in items]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not hasattr(node, "__setitem__"):
        return dict(items)
    if isinstance(node, Mapping) and dataclasses.is_dataclass(node) and torch.compiler.is_compiling():
        return type(node)(**dict(items))  # a Hugging Face output: the compiler cannot trace a copy of one
    duplicate = copy.copy(node)
    for key, value in items:
        if isinstance(node, (Mapping, list)):
            duplicate[key] = value
        else:
            object.__setattr__(duplicate, key, value)  # frozen dataclasses too
    return duplicate


def is_same(first: Any, second: Any) -> bool:
    """`first is second`. The compiler cannot trace that for containers, so there they are compared by their entries."""
    if not isinstance(first, (tuple, list, dict)) or not torch.compiler.is_compiling():
        return first is second
    ours, theirs = children(first) or [], children(second)
    if theirs is None or [key for key, _ in ours] != [key for key, _ in theirs]:
        return False
    return all(is_same(our, their) for (_, our), (_, their) in zip(ours, theirs, strict=True))


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """Replace each leaf with `function(path, leaf)`. A container in which nothing changes is returned itself."""
    items = children(node)
    if items is None:
        return function(path, node)
    check_depth(path)
    mapped = [(key, map_leaves(function, value, (*path, key))) for key, value in items]
    return node if _is_unchanged(mapped, items) else rebuild(node, mapped)


def map_tensors(function: Callable[[Tensor], Any], node: Any, path: Path = ()) -> Any:
    """Replace each tensor with `function(tensor)`. A container in which nothing changes is returned itself."""
    if isinstance(node, Tensor):
        return function(node)
    items = None if holds_only_scalars(node) else children(node)
    if items is None:
        return node
    check_depth(path)
    mapped = [(key, map_tensors(function, value, (*path, key))) for key, value in items]
    return node if _is_unchanged(mapped, items) else rebuild(node, mapped)


def _is_unchanged(mapped: list[tuple[Any, Any]], items: list[tuple[Any, Any]]) -> bool:
    return all(is_same(new, old) for (_, new), (_, old) in zip(mapped, items, strict=True))


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with its path."""
    items = children(node)
    if items is None:
        yield path, node
        return
    check_depth(path)
    for key, value in items:
        if type(value) is Tensor:  # the common case, without a generator for each
            yield (*path, key), value
        else:
            yield from leaves(value, (*path, key))


def show_path(path: Path, root: str = "data") -> str:
    """A path as the user would index it."""
    return root + "".join(f"[{key!r}]" for key in path)


def supports_non_blocking(device: torch.device) -> bool:
    """Whether the device runs later work only after an unfinished copy to it. MPS could read the data too early."""
    return device.type not in ("cpu", "meta", "mps", "xla")


def move(data: Any, device: torch.device | str) -> Any:
    """Move every tensor, and every other object that has a `.to(device)`, to `device`.

    Where the device allows it, the host does not wait for the copies.
    """
    device = torch.device(device)
    return _move(data, device, supports_non_blocking(device), ())


def _move(data: Any, device: torch.device, non_blocking: bool, path: Path) -> Any:
    if isinstance(data, Tensor):
        return data.to(device, non_blocking=non_blocking)
    if holds_only_scalars(data):
        return data[:]
    if callable(getattr(data, "to", None)) and not isinstance(data, type):
        from fabric._core.tensors.uploads import Uploads

        with Uploads(device) if non_blocking else nullcontext():
            moved = data.to(device)
        return data if moved is None else moved
    items = children(data)
    if items is None:
        return data
    check_depth(path)
    return rebuild(data, [(key, _move(value, device, non_blocking, (*path, key))) for key, value in items])
