"""A tensor that is still on disk, and is read in part or in full when it is indexed."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fabric._checkpoint.format.tensors import CPU, UnreadTensor, map_once, to_device
from fabric._core.tensors import shards

Region = tuple[slice, ...]
"""For each dimension, a slice that has both its start and its stop."""


class LazyTensor(UnreadTensor, ABC):
    """Takes `[...]` or a `Region`."""

    shape: torch.Size
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        wanted = tuple(slice(0, size) for size in self.shape) if index is ... else tuple(index)
        result = torch.empty([span.stop - span.start for span in wanted], dtype=self.dtype, device="cpu")
        self.read_into(result, wanted)
        return result

    def read_into(self, target: Tensor, index: Region) -> None:
        """Fill `target`, of any dtype and on any device, with one region."""
        if target.device.type == "xla":  # where each write to a part would be an operation of the graph
            target.copy_(self[index])
        elif target.numel():
            self._fill(target, index)

    @abstractmethod
    def _fill(self, target: Tensor, index: Region) -> None:
        """`read_into`, for a target that has elements and may be written part by part."""


def is_tensor(leaf: Any) -> bool:
    """Whether a leaf of a checkpoint's tree is a tensor, or stands for one."""
    return isinstance(leaf, Tensor | UnreadTensor)


def size_of(leaf: Any) -> int:
    """The bytes of such a leaf, and 0 for any other."""
    return leaf.shape.numel() * leaf.dtype.itemsize if is_tensor(leaf) else 0


def read_tensor(saved: Any, copy_mapped: bool) -> Tensor:
    """A saved tensor in CPU memory. With `copy_mapped`, one that may be a memory-mapped view of the file is copied."""
    if isinstance(saved, UnreadTensor):
        return shards.read(saved)
    return to_device(saved, CPU, copy=copy_mapped)


def read_all(saved: Any, copy_mapped: bool) -> Any:
    """A saved tree, with `read_tensor` applied to each of its tensors."""
    return map_once(lambda tensor: read_tensor(tensor, copy_mapped), saved)
