"""The host memory into which a background save copies device tensors.

torch rounds each pinned allocation up to a power of two, so one for each tensor could pin twice the state. The tensors
are therefore packed into blocks of such sizes. One that would still waste too much goes into ordinary memory, to which
the copy is slower.
"""

import torch
from torch import Tensor

from fabric._core.tensors.forks import never_free_in_child

_ALIGNMENT = 64
_ALLOWED_WASTE = 1 / 8  # of the bytes that are needed
_ALWAYS_ALLOWED_WASTE = 2**20

_Sizes = dict[int, int]
"""The bytes that each tensor needs, by its index, with the largest first."""


class PinnedBlocks:
    """Blocks that are kept for the next save. torch's cache would keep them pinned even if they were freed."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []

    def divide(self, tensors: list[Tensor]) -> list[Tensor]:
        """A contiguous buffer for each tensor, over the memory that the buffers of the last call had."""
        sizes = {index: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for index, tensor in enumerate(tensors)}
        sizes = dict(sorted(sizes.items(), key=lambda item: -item[1]))
        may_waste = sum(sizes.values()) * _ALLOWED_WASTE + _ALWAYS_ALLOWED_WASTE
        buffers, spare = {}, list(self._blocks)
        while sizes:
            if spare:
                block = spare.pop(0)
            else:
                capacity, waste = _fullest_block(sizes)
                if waste <= may_waste:
                    may_waste -= waste
                    block = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True)
                    never_free_in_child(block)
                else:
                    block = torch.empty(max(sizes.values()), dtype=torch.uint8, device="cpu")
                self._blocks.append(block)
            for index, offset in _offsets(sizes, len(block)).items():
                buffers[index] = _buffer_in(block, offset, tensors[index])
                del sizes[index]
        return [buffers[index] for index in range(len(tensors))]


def _offsets(sizes: _Sizes, capacity: int) -> dict[int, int]:
    """Where each tensor that fits into a block begins."""
    offsets, end = {}, 0
    for index, size in sizes.items():
        if end + size <= capacity:
            offsets[index] = end
            end += size
    return offsets


def _fullest_block(sizes: _Sizes) -> tuple[int, int]:
    """The power of two that holds the largest tensor and has the least share of it unused, and its unused bytes."""
    smallest, largest = ((size - 1).bit_length() for size in (max(sizes.values()), sum(sizes.values())))
    capacities = [2**power for power in range(largest, smallest - 1, -1)]
    waste = {capacity: capacity - sum(map(sizes.__getitem__, _offsets(sizes, capacity))) for capacity in capacities}
    return min(waste.items(), key=lambda item: item[1] / item[0])


def _buffer_in(block: Tensor, offset: int, like: Tensor) -> Tensor:
    """It has a storage of its own, since torch.save would write all of the block for a view."""
    storage = block.untyped_storage()[offset : offset + like.nbytes]
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage).view(like.shape)
