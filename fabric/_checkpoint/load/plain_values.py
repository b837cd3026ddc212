"""Loading plain values: numbers, tensors and the containers that hold them.

A dict, a list or a tensor is filled in place where it can be, because the caller may have other references to it.
Never twice, though: `best = model.state_dict()` begins as a view of the model, but was saved with other values.
"""

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._checkpoint.load.modules import ModuleRestorer
from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source, Staged
from fabric._checkpoint.state.views import memory_key
from fabric._core.tensors import shards, tree


class TensorRestorer(Restorer):
    """The load of a tensor that cannot be replaced, such as a parameter outside a module."""

    def __init__(self, source: Source, tensor: Tensor, saved: Any, path: tree.Path) -> None:
        self._source, self._tensor, self._saved, self._path = source, tensor, saved, path

    @override
    def check(self) -> None:
        self._source.check_shape(self._tensor, self._saved, self._path)
        self._values = self._source.read_like(self._saved, self._tensor, keep=False)

    @override
    def apply(self) -> None:
        self._tensor.copy_(self._values)


class ValuesRestorer(Restorer):
    """The load of all other plain values of a state. It comes after that of the `modules`, and spares their tensors."""

    def __init__(self, source: Source, modules: Sequence[ModuleRestorer]) -> None:
        self._source, self._modules = source, modules
        self._entries: list[tuple[Any, Any, Any, tree.Path]] = []
        self._omitted: dict[tree.Path, Collection[Any]] = {}
        self._filled: dict[Any, Any] = {}
        """What has been given a value already. It is kept alive, so that no new object gets its address."""

    def add(self, container: Any, key: Any, saved: Any, path: tree.Path, omitted: Collection[Any]) -> None:
        """Add `container[key]`, which lies at `path`. If it is a dict, it keeps its `omitted` keys."""
        self._entries.append((container, key, saved, path))
        self._omitted[path] = omitted

    @override
    def check(self) -> None:
        self._staged = [
            self._source.stage(saved, container[key], path) for container, key, saved, path in self._entries
        ]

    @override
    def apply(self) -> None:
        loaded = (tensor for module in self._modules for tensor in module.targets.values())
        self._filled = {memory_key(shards.to_local(tensor)): tensor for tensor in loaded}
        for (container, key, _, _), staged in zip(self._entries, self._staged, strict=True):
            if isinstance(container, MutableMapping | list):
                self._assign(container, key, staged)
            else:
                self._fill(container[key], staged)

    def _assign(self, container: Any, key: Any, staged: Staged) -> None:
        """Make `container[key]` the saved value."""
        if not self._fill(container[key], staged):
            if staged.devices and type(container) in (dict, list):
                container[key] = None  # frees the old value's device memory before the new one arrives
            container[key] = staged.on_devices()

    def _fill(self, value: Any, staged: Staged) -> bool:
        """Put the saved value into `value` itself. Returns False if that cannot hold it."""
        saved = staged.values
        key = memory_key(value) if isinstance(value, Tensor) else id(value)
        if key in self._filled:
            return False
        if isinstance(value, Tensor) and isinstance(saved, Tensor) and _can_copy(value, saved):
            self._filled[key] = value
            value.copy_(saved)
        elif isinstance(value, MutableMapping) and isinstance(saved, Mapping):
            self._filled[key] = value
            self._fill_mapping(value, staged)
        elif isinstance(value, list) and isinstance(saved, list):
            self._filled[key] = value
            self._fill_list(value, staged)
        else:
            return False
        return True

    def _fill_mapping(self, value: MutableMapping[Any, Any], staged: Staged) -> None:
        if self._source.strict:
            kept = self._omitted.get(staged.path, ())
            for key in [key for key in value if key not in staged.values and key not in kept]:
                del value[key]
        for key in staged.values:
            if key in value:
                self._assign(value, key, staged.child(key))
            else:
                value[key] = staged.child(key).on_devices()

    def _fill_list(self, value: list[Any], staged: Staged) -> None:
        if len(value) == len(staged.values):
            for index in range(len(value)):
                self._assign(value, index, staged.child(index))
        else:
            value.clear()
            value.extend(staged.on_devices())


def _can_copy(live: Tensor, saved: Tensor) -> bool:
    alike = live.shape == saved.shape and live.dtype == saved.dtype and live.layout == saved.layout == torch.strided
    return alike and live.is_contiguous() and not live.is_inference()
