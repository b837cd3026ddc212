"""Walking an operator's arguments and results.

torch's own pytree leaves reference cycles, which would keep tensors allocated for longer than a job does.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fabric._estimate import torch_private

_SEQUENCES = (list, tuple)


def is_plain(kind: type[Tensor]) -> bool:
    """Whether tensors of this class have a storage of their own, as a parameter has and a DTensor has not."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, _SEQUENCES):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, under their names in the operator's schema."""
    return dict(zip(torch_private.argument_names(operator), args, strict=False)) | kwargs
