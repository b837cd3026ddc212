"""Storages without values, and the device that stands for a GPU.

Every tensor is a plain `torch.Tensor`, so that parameters, DDP's reducer and autograd treat it as in a job. The GPU is
`cpu:0`, which torch tells from `cpu` and yet runs without a driver. A storage without values points into a range of
addresses that is never touched, and so takes no memory.
"""

import mmap
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fabric._estimate import torch_private
from fabric._estimate.patching import around
from fabric._estimate.result import Part
from fabric._estimate.tensors.ledger import Allocation, Ledger

GPU, HOST = torch.device("cpu", 0), torch.device("cpu")
MADE_UP_FLOAT = 0.5
"""What a float without a value reads as. It is finite, a probability, and safe to divide by."""
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_ALIGNMENT, _SPARE_ADDRESSES = 64, 2**30


@dataclass
class Contents:
    """What the dry run knows of a storage. An ordinary one on the host has no such record."""

    stand_in: float | None
    """What each element reads as, if the storage has no values."""
    memory: UntypedStorage | None = None
    """The host's storage at the same address, if there is memory behind it."""
    allocation: Allocation | None = None
    """Its place in the ledger, if it is on the GPU."""
    nbytes: int | None = None
    """Its size, if that was changed."""


def contents_of(tensor: Tensor) -> Contents | None:
    return getattr(tensor.untyped_storage(), "contents", None)


def stand_in_of(tensor: Tensor) -> float | None:
    """What each element reads as, or None if the tensor has values."""
    contents = contents_of(tensor)
    return None if contents is None else contents.stand_in


def allocation_of(tensor: Tensor) -> Allocation | None:
    contents = contents_of(tensor)
    return None if contents is None else contents.allocation


def drop_values(tensor: Tensor) -> None:
    """Note that the values in a tensor's memory mean nothing from now on."""
    contents = vars(tensor.untyped_storage()).setdefault("contents", Contents(None))
    contents.stand_in = MADE_UP_FLOAT


def label(tensor: Tensor, part: Part) -> None:
    """Say what a tensor's memory is for."""
    if (allocation := allocation_of(tensor)) is not None:
        allocation.part = part


def on_host(tensor: Tensor) -> Tensor:
    """A view of a tensor's memory that the CPU's kernels accept."""
    contents = contents_of(tensor)
    if contents is None or contents.memory is None:
        return tensor
    view = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return view.set_(contents.memory, tensor.storage_offset(), tensor.shape, tensor.stride())


class Allocator:
    """Makes the dry run's tensors, and enters those on the GPU in the ledger. Call it with no torch mode active."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._ranges: list[mmap.mmap] = []
        self._address = self._end = 0

    def without_values(self, like: Tensor, device: torch.device, stand_in: float = MADE_UP_FLOAT) -> Tensor:
        """A tensor with the shape, strides and dtype of `like`."""
        nbytes = like.untyped_storage().nbytes()
        return self._view(self._storage(self._unused_address(nbytes), nbytes, device, Contents(stand_in)), like)

    def holding(self, values: Tensor, device: torch.device) -> Tensor:
        """A tensor on `device` that takes over the memory of a new one on the host."""
        return values if device != GPU else self._view(self._on_gpu(values.untyped_storage()), values)

    def _on_gpu(self, memory: UntypedStorage) -> UntypedStorage:
        return self._storage(memory.data_ptr(), memory.nbytes(), GPU, Contents(None, memory))

    def _storage(self, address: int, nbytes: int, device: torch.device, contents: Contents) -> UntypedStorage:
        storage: Any = torch_private.storage_at(address, device, nbytes)
        storage.contents = contents
        if device == GPU:
            contents.allocation = Allocation(self.ledger.part)
            self.ledger.resize(contents.allocation, nbytes)
            weakref.finalize(storage, self.ledger.resize, contents.allocation, 0)
        return storage

    def _view(self, storage: UntypedStorage, like: Any) -> Tensor:
        tensor = torch_private.empty_on(like.dtype, storage.device)
        return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())

    def _unused_address(self, nbytes: int) -> int:
        """Storages overlap, but begin at different addresses, by which libraries find tied weights."""
        self._address += _ALIGNMENT
        if self._address + nbytes > self._end:
            size = 2 * nbytes + _SPARE_ADDRESSES
            self._ranges.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE))
            self._address = np.frombuffer(self._ranges[-1], np.uint8).ctypes.data
            self._end = self._address + size
        return self._address

    def follow_storage_methods(self) -> None:
        """FSDP and DDP's buckets resize storages, and `deepcopy` clones them, unseen by the dispatcher."""
        around(UntypedStorage, "resize_", self._resize)
        around(UntypedStorage, "clone", self._clone)
        around(UntypedStorage, "size", self._size)
        around(UntypedStorage, "nbytes", self._size)

    def _resize(self, resize: Any, storage: Any, nbytes: int) -> UntypedStorage:
        if (contents := getattr(storage, "contents", None)) is None:
            return resize(storage, nbytes)
        contents.nbytes = nbytes
        if contents.allocation is not None:
            self.ledger.resize(contents.allocation, nbytes)
        return storage

    def _size(self, size: Any, storage: Any) -> int:
        contents = getattr(storage, "contents", None)
        return size(storage) if contents is None or contents.nbytes is None else contents.nbytes

    def _clone(self, clone: Any, storage: Any) -> UntypedStorage:
        if (contents := getattr(storage, "contents", None)) is None:
            return clone(storage)
        if contents.stand_in is None:
            return self._on_gpu(clone(contents.memory))
        nbytes = storage.nbytes()
        return self._storage(self._unused_address(nbytes), nbytes, storage.device, Contents(contents.stand_in))
