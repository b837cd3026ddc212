"""The arguments and results of an operator, as a torch mode or a tensor subclass is given them."""

from typing import Any

from torch import Tensor

_SEQUENCES = (list, tuple)
_CONTAINERS = (*_SEQUENCES, dict)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors at any depth. torch's own pytree is slower, and leaves reference cycles that keep them allocated."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, _CONTAINERS):
            found += tensors_in(item)
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def with_device(kwargs: dict[str, Any], device: Any) -> dict[str, Any]:
    """The same keyword arguments, for a result on another device."""
    return kwargs | {name: value for name, value in (("device", device), ("pin_memory", False)) if name in kwargs}
