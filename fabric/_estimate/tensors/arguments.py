"""Walking an operator's arguments and results.

torch's own pytree leaves reference cycles, which would keep tensors allocated for longer than a job does.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fabric._estimate import torch_private

_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, dict)


def is_plain(kind: type[Tensor]) -> bool:
    """Whether tensors of this class have a storage of their own, as a parameter has and a DTensor has not."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, _CONTAINERS):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, _SEQUENCES):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def with_device(kwargs: dict[str, Any], device: Any) -> dict[str, Any]:
    """The same keyword arguments, for a result on another device."""
    return kwargs | {name: value for name, value in (("device", device), ("pin_memory", False)) if name in kwargs}


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, under their names in the operator's schema."""
    return dict(zip(torch_private.argument_names(operator), args, strict=False)) | kwargs
