"""Telling which tensors of a state are views of the same memory, so that each is copied or filled once."""

from typing import Any

import torch
from torch import Tensor

from fabric._parallel.placement import is_deferred


def memory_key(tensor: Tensor) -> Any:
    """A value that is equal for two views of the same memory, such as a state dict gives for tied weights."""
    if is_deferred(tensor):
        return id(tensor)
    has_pointer = tensor.device.type not in ("meta", "xla") and tensor.layout == torch.strided and tensor.numel()
    if not has_pointer or not tensor.data_ptr():  # a subclass that wraps other tensors has a null pointer
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
