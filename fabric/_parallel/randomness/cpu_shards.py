"""Random operations on DTensors whose shards are on the CPU, such as `nn.init.normal_(model.weight)` after set-up.

On a GPU, torch gives each shard its own part of the random sequence. On the CPU it runs the operation on each rank's
shard with that rank's generator, so ranks with the same seed get the same shard. Here each rank draws the full tensor
and keeps its shard, which gives the values of one process, on any number of ranks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private
from fabric._parallel import dtensor_handlers

aten = torch.ops.aten

_IN_PLACE = (aten.normal_.default, aten.uniform_.default)
_LIKE = (aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)


def serve(model: nn.Module) -> None:
    """If the model has shards on the CPU, have DTensor use the handler below until the last such model is freed."""
    sharded = filter(shards.is_sharded, model.parameters())
    if any(torch_private.dtensor_shard_unannounced(tensor).is_cpu for tensor in sharded):
        dtensor_handlers.add(_draw_full_tensor, (*_IN_PLACE, *_LIKE), model)


def _draw_full_tensor(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    tensor, *others = args
    full = torch.empty(tensor.shape, dtype=tensor.dtype, device=shards.to_local(tensor).device)
    full = operator(full, *others, **kwargs)
    if operator in _LIKE:
        return shards.shard_like(full, tensor, full.device)
    shards.to_local(tensor).copy_(full[shards.slices(shards.shard_bounds(tensor))])
    return tensor
