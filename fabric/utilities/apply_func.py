"""Moving and converting the values of a nested collection."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fabric._core.tensors import tree
from fabric.errors import ConfigError
from fabric.utilities.types import _DEVICE

T = TypeVar("T")


def move_data_to_device(batch: T, device: torch.device | str) -> T:
    """Move every tensor in a nested collection, and every other object that has `.to(device)`, to a device.

    Example:
        `batch = move_data_to_device({"x": x, "name": "a"}, "cuda")`
    """
    return tree.move(batch, device)


def convert_to_tensors(data: Any, device: _DEVICE) -> Any:
    """Turn the numbers and NumPy arrays of a nested collection into tensors, and move all of it to `device`."""

    def convert(_: tree.Path, value: Any) -> Any:
        return torch.as_tensor(value) if isinstance(value, int | float | np.ndarray) else value

    return tree.move(tree.map_leaves(convert, data), torch.device(device))


def convert_tensors_to_scalars(data: Any) -> Any:
    """Turn the tensors of a nested collection, each of one element, into numbers."""

    def convert(tensor: Tensor) -> Any:
        if tensor.numel() != 1:
            raise ConfigError(f"A tensor of shape {list(tensor.shape)} is not one number. Reduce it, as to its mean.")
        return tensor.item()

    return tree.map_tensors(convert, data)
