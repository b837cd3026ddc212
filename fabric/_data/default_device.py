"""Keeping the random draws that decide an order on the CPU, whatever torch's default device is.

Under `torch.set_default_device("cuda")`, a sampler's `torch.randperm(n)` draws from the GPU's generator. That gives
another order than the CPU's, and one that differs between ranks.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import has_torch_function_unary


def has_default_device() -> bool:
    """Whether new tensors are made on another device than the CPU."""
    # A default device is a torch function mode, and asking whether there is any is far quicker.
    return has_torch_function_unary(None) and torch.get_default_device().type != "cpu"


def cpu_as_default_device() -> AbstractContextManager[Any]:
    """A context for samplers and iterators that hold no tensors on a device."""
    return torch.device("cpu") if has_default_device() else nullcontext()
