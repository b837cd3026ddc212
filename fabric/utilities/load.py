"""Lightning's private helpers for loading weights, which litgpt and its relatives import."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._checkpoint.format import lazy_tensor, single_file, tensors
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.load import reading
from fabric._storage.paths import StoragePath, wrap_errors
from fabric.errors import CheckpointNotFoundError


class _NotYetLoadedTensor(Tensor):
    """A tensor that is mapped from its file, and read when it is used. Operations on it give plain tensors."""

    __torch_function__: Any = nn.Parameter.__torch_function__

    def _load_tensor(self) -> Tensor:
        """A plain copy in memory."""
        return self.detach().clone()

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._load_tensor()

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def _lazy_load(filename: str | os.PathLike[str], weights_only: bool = True) -> Any:
    """The contents of a `torch.save` file, whose tensors take no memory until they are read."""
    place = StoragePath.of(filename)
    if place.kind() != "file":
        raise CheckpointNotFoundError(f"There is no file at {place}. Check the path.")
    with wrap_errors("read", place):
        return tensors.map_once(_as_not_yet_loaded, single_file.read(place, weights_only, lazy=True))


def _as_not_yet_loaded(tensor: Tensor) -> Tensor:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized
    return tensor.detach().as_subclass(_NotYetLoadedTensor) if is_plain else tensor


def _materialize_tensors(collection: Any) -> Any:
    """The result of `_lazy_load`, or a part of it, with its tensors in memory."""
    return tensors.map_once(lambda t: t._load_tensor() if isinstance(t, _NotYetLoadedTensor) else t, collection)


def _load_distributed_checkpoint(checkpoint_folder: str | os.PathLike[str], weights_only: bool = True) -> Any:
    """All of a sharded checkpoint, in this process's memory."""
    place = StoragePath.of(checkpoint_folder)
    with wrap_errors("read", place):
        reading.verify(place)
        read_file = partial(single_file.read, weights_only=weights_only, lazy=False)
        saved = reading.read(place, read_file, weights_only=weights_only)
        return lazy_tensor.read_all({key: value for key, value in saved.items() if key != KEY}, copy_mapped=False)
