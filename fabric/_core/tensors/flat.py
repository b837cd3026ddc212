"""Joining many tensors into few flat ones, so that they take few collectives."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_BUCKET_BYTES = 32 * 2**20


def buckets(tensors: Iterable[Tensor], limit: float = _BUCKET_BYTES) -> Iterator[list[Tensor]]:
    """Group tensors by device and dtype, at most `limit` bytes at a time, in an order that all ranks share."""
    filling: dict[tuple[str, torch.dtype], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        key = (tensor.device.type, tensor.dtype)
        size = tensor.numel() * tensor.element_size()
        bucket, held = filling.get(key, ([], 0))
        if bucket and held + size > limit:
            yield bucket
            bucket, held = [], 0
        bucket.append(tensor)
        filling[key] = bucket, held + size
    for bucket, _ in filling.values():
        yield bucket


def flatten(tensors: list[Tensor]) -> Tensor:
    """The values of tensors of one dtype, concatenated into a new 1-D tensor."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def unflatten(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    """The reverse of `flatten`: views of `flat` with the shapes of `like`."""
    parts = flat.split_with_sizes([tensor.numel() for tensor in like])
    return [part.view_as(tensor) for part, tensor in zip(parts, like, strict=True)]


def as_bytes(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor's memory, which every backend can move whatever the dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
