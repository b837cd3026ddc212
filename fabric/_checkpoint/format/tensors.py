"""Finding, replacing and moving the tensors of a state, whatever holds them.

`tree.py` walks dicts, lists, tuples and dataclasses. A checkpoint can also hold a deque, a set, a namespace
or any other picklable object. Pickle finds the tensors in those, and the last part of such a tensor's path is its
number in the order in which pickle meets it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fabric._checkpoint.format.nesting import SCALARS, is_flat
from fabric._core.tensors import quantized, tree
from fabric._core.tensors.packing import TensorPickler, unpack

T = TypeVar("T")

CPU = torch.device("cpu")


class UnreadTensor:
    """The base of the objects that stand for a tensor which is still on disk."""


def instances_of(kind: type[T], node: Any, path: tree.Path = ()) -> dict[tree.Path, T]:
    """The instances of a class in a tree, by their paths."""
    if isinstance(node, kind):
        return {path: node}
    found: dict[tree.Path, T] = {}
    for key, value in tree.children(node) or ():
        if type(value) not in SCALARS and not is_flat(value):
            found |= instances_of(kind, value, (*path, key))
    return found


def map_with_paths(function: Callable[[tree.Path, Any], Any], node: Any, path: tree.Path = ()) -> Any:
    """Replace each tensor with `function(path, tensor)`. A container in which nothing changes is returned itself."""
    if isinstance(node, Tensor | UnreadTensor):
        return function(path, node)
    items = tree.children(node)
    if items is None:
        return _map_inside_object(function, node, path)
    changed = False
    for position, (key, value) in enumerate(items):
        if type(value) is Tensor:  # the common case, without a further call
            mapped = function((*path, key), value)
        elif type(value) in SCALARS or is_flat(value):
            continue
        else:
            mapped = map_with_paths(function, value, (*path, key))
        if mapped is not value:
            items[position], changed = (key, mapped), True
    return tree.rebuild(node, items) if changed else node


def _map_inside_object(function: Callable[[tree.Path, Any], Any], node: Any, path: tree.Path) -> Any:
    if type(node) in SCALARS or isinstance(node, np.ndarray | np.generic):
        return node
    try:
        pickler = TensorPickler(node)
    except Exception:
        return node  # a save reports this when it writes, and a load only replaces such an object
    mapped = [function((*path, number), tensor) for number, tensor in enumerate(pickler.tensors)]
    if all(new is old for new, old in zip(mapped, pickler.tensors, strict=True)):
        return node
    return unpack(pickler.skeleton, mapped)


def by_path(node: Any, path: tree.Path = ()) -> dict[tree.Path, Any]:
    """Every tensor in `node`, by its path."""
    found: dict[tree.Path, Any] = {}
    map_with_paths(found.setdefault, node, path)
    return found


def map_once(function: Callable[[Any], Any], node: Any) -> Any:
    """Replace each tensor with `function(tensor)`. Tied weights are mapped once, and so stay one tensor."""
    mapped: dict[int, tuple[Any, Any]] = {}

    def once(_: tree.Path, tensor: Any) -> Any:
        if id(tensor) not in mapped:
            mapped[id(tensor)] = tensor, function(tensor)  # the tensor is kept, so that no other gets its id
        return mapped[id(tensor)][1]

    return map_with_paths(once, node)


def to_device(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Like `tensor.to(device)`, but the result is a leaf of the autograd graph, and a parameter stays a parameter."""
    if tensor.device == device and not copy:
        return tensor
    if quantized.is_quantized_wrapper(tensor):
        return quantized.map_inner(lambda inner: to_device(inner, device, copy), tensor)
    moved = tensor.detach().to(device, copy=copy)
    if type(tensor) is nn.Parameter:
        return nn.Parameter(moved, tensor.requires_grad)
    return moved.requires_grad_() if tensor.requires_grad and tensor.is_leaf else moved
