"""Casting the tensors in a call's arguments, without losing what the call writes into them.

A cast makes new tensors, and so new containers to hold them. The function that is called then has copies of the
caller's dicts, lists and batch objects. `WriteBack` carries its changes over to the originals afterwards.
"""

import copy
import operator
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import torch_private, tree
from fabric.errors import FabricError, UsageError

_COMMON_TYPES = (dict, list, tuple, int, float, bool, str, type(None))
_DTYPE_ERROR = re.compile("same d?type|mixed dtype|expected scalar type|Input type|must have the type|weight dtype")
"""How torch's operators say that an input and a weight differ in dtype."""


@contextmanager
def explaining_dtype_errors(advice: str) -> Iterator[None]:
    """Add `advice` to an error of torch's about operands of different dtypes."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, FabricError) or not _DTYPE_ERROR.search(str(error)):
            raise
        raise UsageError(f"{error}\n{advice}") from error


def cast_tensors(cast: Callable[[Tensor], Tensor], data: Any) -> Any:
    """Apply `cast` to each tensor. A container in which nothing changes is returned itself.

    What occurs twice is cast once, so that `query is key` stays true.
    """
    # Under the compiler, an id would tie the compiled code to this very tensor.
    return _cast_once(cast, data, (), (), None if torch.compiler.is_compiling() else {})


_Done = dict[int, tuple[Any, Any]] | None
"""What has been cast, by its id. Each is kept beside its result, so that its id is not used again."""


def _cast_once(
    cast: Callable[[Tensor], Tensor], node: Any, path: tree.Path, ancestors: tuple[Any, ...], done: _Done
) -> Any:
    if done is None:
        return _cast(cast, node, path, ancestors, done)
    if type(node) in tree.SCALAR_TYPES or tree.holds_only_scalars(node):
        return node
    if (key := id(node)) not in done:
        done[key] = node, _cast(cast, node, path, ancestors, done)
    return done[key][1]


def _cast(cast: Callable[[Tensor], Tensor], node: Any, path: tree.Path, ancestors: tuple[Any, ...], done: _Done) -> Any:
    if isinstance(node, Tensor):
        return cast(node)
    entries = _entries(node)
    if entries is None:
        return node
    if _is_batch_object(node):  # which may refer to itself
        if any(node is ancestor for ancestor in ancestors):
            return node
        ancestors = (*ancestors, node)
    tree.check_depth(path)
    converted = {key: _cast_once(cast, value, (*path, key), ancestors, done) for key, value in entries.items()}
    if all(tree.is_same(converted[key], value) for key, value in entries.items()):
        return node
    if not _is_batch_object(node):
        return tree.rebuild(node, list(converted.items()))
    duplicate = copy.copy(node)
    for name, value in converted.items():
        object.__setattr__(duplicate, name, value)
    return duplicate


class WriteBack:
    """Remembers which of a call's arguments are copies, and gives the originals the changes made to them.

    Example:
        ```python
        write_back = WriteBack(arguments, converted)
        output = function(*converted)
        write_back.apply()
        ```
    """

    def __init__(self, original: Any, converted: Any) -> None:
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        """Each original with its copy, and the copy's entries before the call."""
        self._tensors: list[tuple[Tensor, Tensor, int]] = []
        """Each original with its cast, and the cast's version before the call."""
        self._match(original, converted)

    def _match(self, original: Any, converted: Any) -> None:
        if tree.is_same(original, converted):
            return
        if isinstance(original, Tensor) and isinstance(converted, Tensor):
            is_cast = original.shape == converted.shape and original.dtype != converted.dtype
            if is_cast and not torch.compiler.is_compiling() and not converted.is_inference():
                self._tensors.append((original, converted, torch_private.version(converted)))
            return
        before, after = _entries(original), _entries(converted)
        if before is None or after is None or list(before) != list(after):
            return
        if not isinstance(original, tuple):
            self._containers.append((original, converted, after))
        for key, value in before.items():
            self._match(value, after[key])

    def with_originals(self, output: Any, convert: Callable[[Any], Any]) -> Any:
        """`output`, with the caller's own container wherever the call has returned its copy. Call this before `apply`.

        What the call has written into such a container is output too, and goes through `convert`.
        """
        if not self._containers or isinstance(output, Tensor) or torch.compiler.is_compiling():
            return output
        for original, converted, before in self._containers:
            if output is converted:
                after = _entries(converted) or {}
                written = {key: convert(value) for key, value in after.items() if value is not before.get(key)}
                _copy_changes(converted, after, after | written)
                return original
        items = [] if tree.holds_only_scalars(output) else tree.children(output) or []
        mapped = [(key, self.with_originals(value, convert)) for key, value in items]
        is_unchanged = all(new is old for (_, new), (_, old) in zip(mapped, items, strict=True))
        return output if is_unchanged else tree.rebuild(output, mapped)

    def apply(self) -> None:
        """Call this once the call has returned."""
        for original, converted, version in self._tensors:
            if torch_private.version(converted) != version and not original.requires_grad:
                # The elements that were left alone keep the bits that the cast has rounded away.
                changed = converted != original.to(converted.dtype)
                original.copy_(torch.where(changed, converted.detach(), original))
        for original, converted, before in self._containers:
            _copy_changes(original, before, _entries(converted) or {})


def _copy_changes(original: Any, before: dict[Any, Any], after: dict[Any, Any]) -> None:
    is_eager = not torch.compiler.is_compiling()
    if is_eager and list(before) == list(after) and all(map(operator.is_, before.values(), after.values())):
        return
    changed = {key: value for key, value in after.items() if key not in before or not tree.is_same(before[key], value)}
    removed = [key for key in before if key not in after]
    if not changed and not removed:
        return
    if isinstance(original, list):
        original[:] = [changed[index] if index in changed else original[index] for index in after]
    elif isinstance(original, MutableMapping):
        original.update(changed)
        for key in removed:
            original.pop(key, None)  # it may have been passed twice
    elif not isinstance(original, Mapping):
        for name, value in changed.items():
            object.__setattr__(original, name, value)
        for name in removed:
            if hasattr(original, name):
                object.__delattr__(original, name)


def _entries(node: Any) -> dict[Any, Any] | None:
    """A container's items or a batch object's attributes, or None for anything else."""
    if _is_batch_object(node):
        slots = [name for kind in type(node).__mro__ for name in vars(kind).get("__slots__", ())]
        in_slots = {name: getattr(node, name) for name in slots if not name.startswith("__") and hasattr(node, name)}
        return in_slots | getattr(node, "__dict__", {})
    items = tree.children(node)
    return None if items is None else dict(items)


def _is_batch_object(node: Any) -> bool:
    """Whether this is a class of the user's that has a `.to`, such as a graph.

    Its attributes are cast here, since its own `.to(dtype)` may not exist, or may cast its integer tensors too.
    """
    # A tuple of classes, since the compiler of torch 2.9 cannot trace their union.
    if isinstance(node, (Tensor, nn.Module, type)) or type(node) in _COMMON_TYPES or not hasattr(node, "to"):
        return False
    return tree.children(node) is None
