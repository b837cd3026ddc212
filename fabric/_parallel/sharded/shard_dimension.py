"""Choosing the dimension along which FSDP divides a parameter."""

from torch import Tensor
from torch.distributed.tensor import Shard

from fabric._core.tensors import shards

_PADDING_ALLOWED = 0.05
_SMALL_ELEMENTS = 1024


def shard_dimension(parameter: Tensor, ranks: int) -> Shard:
    """The first dimension, unless that would leave much padding, as 8 stacked experts would on 64 ranks.

    Any other dimension costs a copy in each all-gather, and FSDP takes it only if the ranks divide it exactly.
    """
    shape = shards.to_local(parameter).shape
    padding = -shape[0] % ranks
    if padding <= _PADDING_ALLOWED * shape[0] or parameter.numel() < _SMALL_ELEMENTS:
        return Shard(0)
    if not parameter.is_floating_point():  # the packed values of a quantized weight are read and written by rows
        return Shard(0)
    taken = shards.shard_dims(parameter) if shards.is_sharded(parameter) else []
    return Shard(next((dim for dim, size in enumerate(shape) if size % ranks == 0 and dim not in taken), 0))
