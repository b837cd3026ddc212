"""`torch._foreach_*` on lists that hold both shards and plain tensors, as an EMA of parameters and buffers does.

DTensor refuses such a list, although each position pairs a shard with a shard, or a plain tensor with a plain one. Here
the operator runs once for each kind. A position that does pair a shard with a plain tensor is still an error.
"""

from typing import Any

import torch
from torch import nn

from fabric._core.tensors.shards import is_sharded
from fabric._parallel import dtensor_handlers

_OVERLOADS = {"lerp": "Scalar", "mul": "Scalar", "div": "Scalar", "add": "List", "sub": "List", "copy": "default"}
_OPERATORS = [
    getattr(getattr(torch.ops.aten, f"_foreach_{name}{in_place}"), overload)
    for name, overload in _OVERLOADS.items()
    for in_place in ("", "_")
]


def serve(model: nn.Module) -> None:
    """Have DTensor use the handler below, if the model has tensors of both kinds."""
    if len({_mesh_of(tensor) for tensor in (*model.parameters(), *model.buffers())}) > 1:
        dtensor_handlers.add(_run_for_each_kind, _OPERATORS, model)


def _mesh_of(tensor: Any) -> Any:
    return tensor.device_mesh if is_sharded(tensor) else None


def _run_for_each_kind(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kinds: dict[Any, list[int]] = {}
    for position, tensor in enumerate(args[0]):
        kinds.setdefault(_mesh_of(tensor), []).append(position)
    has_equal_lengths = all(len(argument) == len(args[0]) for argument in args if isinstance(argument, list))
    if len(kinds) == 1 or not has_equal_lengths:
        return dtensor_handlers.call_unhandled(_run_for_each_kind, operator, args, kwargs)
    results: dict[int, Any] = {}
    for positions in kinds.values():
        own = [[argument[i] for i in positions] if isinstance(argument, list) else argument for argument in args]
        outputs = dtensor_handlers.call_unhandled(_run_for_each_kind, operator, own, kwargs)
        results.update(zip(positions, outputs or (), strict=False))
    return [results[position] for position in sorted(results)] or None  # an operator that works in place returns None
