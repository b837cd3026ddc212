"""Refusing to read a number of which each rank has only a part, such as `p.grad.norm().item()`.

DTensor leaves a sum, norm or maximum of shards unreduced until an operator needs it, and `.item()` would return this
rank's part. It is not reduced here, because a loop often reads such a number on rank 0 alone, in order to log it.
The result of `any()` or `all()` is reduced: all ranks branch on it, as they do inside `nn.init.trunc_normal_`.
"""

from typing import Any

import torch
from torch import nn

from fabric._core.tensors import shards, torch_private
from fabric._parallel import dtensor_handlers
from fabric.errors import UsageError


def serve(model: nn.Module) -> None:
    """Have DTensor use the handler below, if the model has shards."""
    if any(map(shards.is_sharded, model.parameters())):
        dtensor_handlers.add(_read_number, [torch_private.READ_NUMBER], model)


def _read_number(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(placement.is_partial() and ranks > 1 for placement, ranks in axes):
        if tensor.dtype == torch.bool:
            return tensor.full_tensor().item()
        raise UsageError(
            "This number comes from sharded tensors, and each rank has only its own part of it. Have all ranks call "
            ".full_tensor() first, as in p.grad.norm().full_tensor().item(). For the norm of all gradients, use what "
            "fabric.clip_gradients returns."
        )
    return dtensor_handlers.call_unhandled(_read_number, operator, args, kwargs)
