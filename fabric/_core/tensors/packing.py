"""Splitting any picklable object into a small pickle and its tensors, so that tensors travel uncopied.

A pickled tensor remembers its device, so unpickling it elsewhere would use the sender's GPU. The tensors that must stay
in the pickle, such as sparse ones and subclasses, are therefore stored as CPU copies, for the receiver to move.
"""

import io
import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core.tensors import shards


class TensorPickler(pickle.Pickler):
    """Pickles an object without its tensors, whatever holds them. `unpack` puts them, or others, in their places.

    Attributes:
        skeleton: The pickle.
        tensors: Those that `takes_out` has chosen, each once, in the order in which pickle met them.
    """

    def __init__(self, obj: Any) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.dump(obj)
        self.skeleton = file.getvalue()

    def takes_out(self, tensor: Tensor) -> bool:
        """Any other tensor pickles itself. A parameter does that through its `.data`, which then comes here."""
        return True

    @override
    def reducer_override(self, obj: Any) -> Any:
        # Unlike `persistent_id`, this is not called for numbers, strings, lists and dicts, or twice for one object.
        if not (isinstance(obj, Tensor) and self.takes_out(obj)):
            return NotImplemented
        self.tensors.append(obj)
        return _taken_out, (len(self.tensors) - 1,)


def _taken_out(index: int) -> NoReturn:
    """Stands for a tensor in a skeleton."""
    raise pickle.UnpicklingError(f"Tensor {index} is not in this pickle. Load it with unpack().")


class _DensePickler(TensorPickler):
    """Takes out only the tensors that a collective can carry."""

    @override
    def takes_out(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)

    @override
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor) or self.takes_out(obj):
            return super().reducer_override(obj)
        if obj.is_cpu or obj.is_meta or isinstance(obj, torch.nn.Parameter) or shards.is_sharded(obj):
            return NotImplemented
        return _moved, (_moved(obj, "cpu"),)


def pack(obj: Any, detach: bool = True) -> tuple[bytes, list[Tensor]]:
    """Return the *skeleton* of `obj`, which is its pickle without its dense tensors, and those tensors."""
    pickler = _DensePickler(obj)
    return pickler.skeleton, [tensor.detach() for tensor in pickler.tensors] if detach else pickler.tensors


def _moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on that device, with the attributes that a subclass's `to` may have dropped."""
    copy = tensor.detach().to(device)
    for name, value in vars(tensor).items():
        vars(copy).setdefault(name, value)
    return copy


def unpack(skeleton: bytes, tensors: Sequence[Any], device: torch.device | str = "cpu") -> Any:
    """The reverse of `pack`. Only for bytes that this job's own ranks made.

    The tensors that `pack` has copied from a device into the skeleton go to `device`.
    """
    return _Unpacker(skeleton, tensors, device).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Any], device: torch.device | str) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors, self._device = tensors, device

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module != __name__:
            return super().find_class(module, name)
        return self._tensors.__getitem__ if name == _taken_out.__name__ else partial(_moved, device=self._device)
