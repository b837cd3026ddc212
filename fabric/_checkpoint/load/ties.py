"""Refusing a file in which two weights differ that the model ties."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.format.lazy_tensor import LazyTensor
from fabric.errors import CheckpointError

_COMPARED_ELEMENTS = 2**14


def check_ties(saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    """Two weights that differ in the file cannot both be loaded into one tensor.

    torch's `load_state_dict` keeps the last, and so loses the other. transformers' `from_pretrained` would untie them,
    and published models such as Flan-T5 rely on that.
    """
    first_keys: dict[int, str] = {}
    for key, tensor in live.items():
        if key not in saved or not isinstance(tensor, Tensor):
            continue
        first = first_keys.setdefault(id(tensor), key)
        if _differ(saved[first], saved[key]):
            raise CheckpointError(
                f"The model ties {key!r} to {first!r}, but they have different values in the file. Untie them before "
                "loading and before set-up, as in `layer.weight = torch.nn.Parameter(layer.weight.clone())`, or leave "
                "one of them out with load_raw's `rename`."
            )


def _differ(first: Any, second: Any) -> bool:
    """Compares a few rows from the middle, so that no rank has to read both tensors."""
    if first is second or not (_is_dense(first) and _is_dense(second)) or first.shape != second.shape:
        return False
    index: Any = ...
    if first.shape.numel() > _COMPARED_ELEMENTS:
        length, *row_shape = first.shape
        count = math.ceil(_COMPARED_ELEMENTS / math.prod(row_shape))
        start = (length - count) // 2
        index = (slice(start, start + count), *(slice(0, size) for size in row_shape))
    dtype = torch.complex128 if first.dtype.is_complex else torch.float64
    return not torch.allclose(first[index].to(dtype), second[index].to(dtype), rtol=0, atol=0, equal_nan=True)


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter):
        return isinstance(value, LazyTensor)
    return value.layout == torch.strided and not value.is_quantized and not value.is_meta
