"""Bringing the tensors that rank 0 writes by itself to its CPU, so that the file opens on a machine with no GPU."""

from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.format import tensors
from fabric._core.tensors import shards


def gather_to_rank_zero(saved: Any, is_rank_zero: bool, background: bool) -> Any:
    """On rank 0, the tree with full CPU tensors. On other ranks, None. All ranks call this.

    For a `background` save, plain tensors stay on the device: the snapshot copies them into its own buffers.
    """

    def gather(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
        return tensor if is_plain and (background or tensor.is_cpu) else gather_tensor(tensor, is_rank_zero)

    gathered = tensors.map_once(gather, saved)
    return gathered if is_rank_zero else None


def gather_tensor(tensor: Tensor, is_rank_zero: bool) -> Tensor:
    """On rank 0, the full tensor on the CPU. The other ranks, which call this too, get their own tensor back."""
    if shards.is_sharded(tensor):
        from fabric._checkpoint.save.gathering_shards import gather_dtensor

        return gather_dtensor(tensor, is_rank_zero)
    return tensors.to_device(tensor, tensors.CPU) if is_rank_zero else tensor
