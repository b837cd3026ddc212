"""Telling what set-up has returned, and getting the originals back."""

from typing import Any

from fabric._core.tensors import tree
from fabric._core.tensors.torch_private import uncompiled
from fabric._data.loader import FabricLoader
from fabric._step.module import FabricModule
from fabric._step.optimizer import FabricOptimizer

# Lightning's names.
_FabricModule = FabricModule
_FabricOptimizer = FabricOptimizer
_FabricDataLoader = FabricLoader


def is_wrapped(obj: object) -> bool:
    """Whether a module, optimizer or loader is one that a set-up call returned.

    Example:
        ```python
        assert is_wrapped(fabric.setup(torch.nn.Linear(4, 1)))
        ```
    """
    return isinstance(uncompiled(obj), FabricModule | FabricOptimizer | FabricLoader)


def _unwrap_objects(collection: Any) -> Any:
    """Replace each set-up module, optimizer and loader in a nested collection with the original."""

    def unwrap(_: tree.Path, value: Any) -> Any:
        if isinstance(wrapper := uncompiled(value), FabricModule):
            return wrapper.module
        if isinstance(value, FabricOptimizer):
            return value._fabric_record.optimizer
        return value._dataloader if isinstance(value, FabricLoader) else value

    return tree.map_leaves(unwrap, collection)
