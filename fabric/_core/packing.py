"""Splitting any picklable object into a small pickle and its tensors, so that tensors travel uncopied."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pack(obj: Any) -> tuple[bytes, list[Tensor]]:
    """Return the pickle of `obj` without its dense tensors, and those tensors, detached."""
    numbers: dict[int, int] = {}
    tensors: list[Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized or value.is_meta:
                return None
            if id(value) not in numbers:
                numbers[id(value)] = len(tensors)
                tensors.append(value)
            return numbers[id(value)]

    file = io.BytesIO()
    Packer(file).dump(obj)
    return file.getvalue(), [tensor.detach() for tensor in tensors]


def unpack(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    """The reverse of `pack`. Only for bytes that this job's own ranks made."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> Tensor:
            return tensors[number]

    return Unpacker(io.BytesIO(skeleton)).load()
