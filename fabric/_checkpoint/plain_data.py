"""Passing over long containers of numbers and strings, such as a loss history or a list of the ids seen so far.

A save walks its state several times to find tensors and objects, and a walk in Python costs more for each item than
pickling it. Here the items' types are collected by `set` and `map`, which run in C, one level of nesting at a time.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from fabric._core import tree

T = TypeVar("T")

_SCALARS = frozenset({type(None), bool, int, float, str})
_CONTAINERS = frozenset({list, tuple, set, dict, collections.OrderedDict, collections.Counter})
_MIN_LENGTH = 64
_MAX_DEPTH = 4


def is_plain(node: Any) -> bool:
    """Whether this is a long container in which there is nothing to find, and which a weights-only load accepts."""
    return type(node) in _CONTAINERS and has_plain_items(node)


def has_plain_items(node: Any) -> bool:
    """The same for the contents alone, of a deque or a defaultdict too."""
    if not isinstance(node, list | tuple | set | dict | collections.deque) or len(node) < _MIN_LENGTH:
        return False
    if type(node) not in (*_CONTAINERS, collections.deque, collections.defaultdict):
        return False  # a subclass may have attributes
    level = [*node, *node.values()] if isinstance(node, dict) else node
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, level))
        if kinds <= _SCALARS:
            return True
        if not kinds <= _SCALARS | _CONTAINERS:
            return False
        if not kinds.isdisjoint(_SCALARS):
            level = list(itertools.compress(level, map(_CONTAINERS.__contains__, map(type, level))))
        inner = list(itertools.chain.from_iterable(level))
        if any(issubclass(kind, dict) for kind in kinds):
            dicts = itertools.compress(level, map(isinstance, level, itertools.repeat(dict)))
            inner.extend(itertools.chain.from_iterable(map(dict.values, dicts)))
        level = inner
    return False


def is_flat(node: Any) -> bool:
    """Whether this is a list or a tuple that holds nothing but numbers and strings."""
    return type(node) in (list, tuple) and set(map(type, node)) <= _SCALARS


def leaves(node: Any) -> Iterator[Any]:
    """The leaves of a tree, with each plain container as one leaf."""
    items = None if is_plain(node) else tree.children(node)
    if items is None:
        yield node
        return
    for _, value in items:
        yield from leaves(value)


def find(kind: type[T], node: Any, path: tree.Path = ()) -> dict[tree.Path, T]:
    """The instances of a class in a tree, by their paths."""
    if isinstance(node, kind):
        return {path: node}
    found: dict[tree.Path, T] = {}
    for key, value in (None if is_plain(node) else tree.children(node)) or ():
        found |= find(kind, value, (*path, key))
    return found


def map_leaves(function: Callable[[tree.Path, Any], Any], node: Any, path: tree.Path = ()) -> Any:
    """Like `tree.map_leaves`, with each plain container as one leaf."""
    items = None if is_plain(node) else tree.children(node)
    if items is None:
        return function(path, node)
    mapped = [(key, map_leaves(function, value, (*path, key))) for key, value in items]
    unchanged = all(new is old for (_, new), (_, old) in zip(mapped, items, strict=True))
    return node if unchanged else tree.rebuild(node, mapped)
