"""Splitting any picklable object into a small pickle and its tensors, so that tensors travel uncopied.

A pickled tensor remembers its device, so unpickling it elsewhere would use the sender's GPU. The tensors that must stay
in the pickle, such as sparse ones and subclasses, are therefore stored as CPU copies, for the receiver to move.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core import shards


def pack(obj: Any, detach: bool = True) -> tuple[bytes, list[Tensor]]:
    """Return the *skeleton* of `obj`, which is its pickle without its dense tensors, and those tensors."""
    indices: dict[int, int] = {}
    tensors: list[Tensor] = []

    class Packer(pickle.Pickler):
        @override
        def persistent_id(self, value: Any) -> int | Tensor | None:
            if not isinstance(value, Tensor) or value.is_meta:
                return None
            if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
                return _cpu_copy(value)  # an id is pickled in place of its object
            if id(value) not in indices:
                indices[id(value)] = len(tensors)
                tensors.append(value)
            return indices[id(value)]

    file = io.BytesIO()
    Packer(file).dump(obj)
    return file.getvalue(), [tensor.detach() for tensor in tensors] if detach else tensors


def _cpu_copy(tensor: Tensor) -> Tensor | None:
    """None for a tensor that may pickle itself. A parameter does that through its `.data`, which is packed in turn."""
    if tensor.is_cpu or isinstance(tensor, torch.nn.Parameter) or shards.is_sharded(tensor):
        return None
    return _moved(tensor, "cpu")


def _moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on that device, with the attributes that a subclass's `to` may have dropped."""
    copy = tensor.detach().to(device)
    for name, value in vars(tensor).items():
        vars(copy).setdefault(name, value)
    return copy


def unpack(skeleton: bytes, tensors: Sequence[Tensor], device: torch.device | str = "cpu") -> Any:
    """The reverse of `pack`. Only for bytes that this job's own ranks made.

    The tensors that `pack` has copied from a device into the skeleton go to `device`.
    """

    class Unpacker(pickle.Unpickler):
        @override
        def persistent_load(self, saved: int | Tensor) -> Tensor:
            return _moved(saved, device) if isinstance(saved, Tensor) else tensors[saved]

    return Unpacker(io.BytesIO(skeleton)).load()


def dumps_on_cpu(obj: Any) -> bytes:
    """An ordinary pickle of `obj` with its tensors on the CPU, so that loading it starts no device."""
    skeleton, tensors = pack(obj)
    return pickle.dumps(unpack(skeleton, [tensor.cpu() for tensor in tensors]))
