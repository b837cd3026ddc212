"""Finding parameters whose replicas are not bit-identical, by comparing checksums.

A tensor is cut into chunks. Each chunk's bits are read as integers, multiplied by a different odd weight for each
position, and summed modulo 2**64. So a flipped bit or two swapped elements always change a sum, and a NaN equals the
same NaN. The sums are computed where the tensor is, one chunk at a time, and reach the host in one transfer.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private
from fabric._core.tensors.flat import as_bytes
from fabric._step.module import original
from fabric.strategies import Strategy

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16}
_MIN_CHUNK, _MAX_CPU_CHUNK, _MAX_DEVICE_CHUNK = 2**8, 2**17, 2**22
_MAX_HASHED_BYTES = 2**14
"""A CPU tensor of up to this size is hashed as it is, which takes less time than starting the sum."""


def diverged_parameters(module: nn.Module, strategy: Strategy) -> list[str]:
    """The names of the module's parameters that differ between ranks. All ranks call this, and get the same list.

    A DTensor's shard is compared among the ranks that hold the same shard. Buffers are left out, since each rank
    updates its own batch-norm statistics. Under a strategy whose replicas differ by design, the list is empty.
    """
    parameters = {name.replace("_orig_mod.", ""): p for name, p in original(module).named_parameters()}
    with strategy.comm.call("diverged_parameters"):
        return diverged_tensors(parameters, strategy)


def diverged_tensors(named: Mapping[str, Tensor], strategy: Strategy) -> list[str]:
    """The same for any tensors. Each is compared among the ranks that give its name."""
    comm = strategy.comm
    if strategy.replicas_differ or comm.size == 1:
        return []
    replicated = {name: tensor for name, tensor in named.items() if _has_replicas(tensor, comm.size)}
    sums = comm.run_or_raise_all(lambda: checksums(replicated))
    own = {
        (name, shards.shard_bounds(tensor) if shards.is_sharded(tensor) else None): sums.get(name)
        for name, tensor in replicated.items()
    }
    seen = defaultdict(set)
    for theirs in comm.distinct_objects(own):
        for name_and_shard, checksum in theirs.items():
            seen[name_and_shard].add(checksum)
    return list(dict.fromkeys(name for (name, _), found in seen.items() if len(found) > 1))


def _has_replicas(tensor: Any, world_size: int) -> bool:
    if not shards.is_sharded(tensor):
        return True
    if any(placement.is_partial() for placement in tensor.placements):
        return False
    axes = zip(tensor.device_mesh.shape, shards.shard_dims(tensor), strict=True)
    return math.prod(size for size, dim in axes if dim is not None) < world_size


@torch.no_grad()
def checksums(named: Mapping[Any, Tensor]) -> dict[Any, bytes]:
    """Those of the values that this rank holds of each tensor. A lazy or a meta tensor has none, and is left out."""
    named = {name: tensor for name, tensor in named.items() if not (nn.parameter.is_lazy(tensor) or tensor.is_meta)}
    hashes = {name: hashlib.blake2b(f"{t.shape} {t.dtype}".encode(), digest_size=8) for name, t in named.items()}
    by_device = defaultdict(list)
    for name, tensor in named.items():
        for dense in dense_parts(tensor):
            if dense.is_cpu and 0 < dense.nbytes <= _MAX_HASHED_BYTES:
                hashes[name].update(as_bytes(dense.resolve_neg().contiguous()).numpy().data)
            elif dense.numel():
                by_device[dense.device].append((name, dense))
    for device, parts in by_device.items():
        # The temporaries take 16 bytes an element, so this keeps them below the size of the largest gradient.
        chunk_size = max(max(dense.nbytes for _, dense in parts) // 32, _MIN_CHUNK)
        chunk_size = min(chunk_size, _MAX_CPU_CHUNK if device.type == "cpu" else _MAX_DEVICE_CHUNK)
        weights = _weights(chunk_size, device)
        chunks = [(name, chunk) for name, dense in parts for chunk in _chunks(dense, chunk_size)]
        sums = torch.empty(len(chunks), dtype=torch.int64, device=device)
        for index, (_, chunk) in enumerate(chunks):
            sums[index] = _weighted_sum(chunk, weights)
        for (name, _), total in zip(chunks, sums.tolist(), strict=True):
            hashes[name].update(total.to_bytes(8, "little", signed=True))
    return {name: digest.digest() for name, digest in hashes.items()}


def dense_parts(tensor: Any) -> Iterator[Tensor]:
    """The plain, real tensors that hold this rank's values of a tensor of any kind."""
    if torch_private.has_inner_tensors(tensor) and not shards.is_sharded(tensor):  # such as a quantized weight
        for inner in torch_private.inner_tensors(tensor):
            yield from dense_parts(inner)
    elif shards.is_sharded(tensor):
        yield from dense_parts(shards.to_local(tensor))
    elif tensor.is_sparse:
        coalesced = tensor.detach().coalesce()
        yield coalesced.indices()
        yield from dense_parts(coalesced.values())
    elif tensor.layout != torch.strided:
        yield from dense_parts(tensor.values())
    elif tensor.is_complex():
        yield torch.view_as_real(tensor.detach().resolve_conj())
    else:
        yield tensor.int_repr() if tensor.is_quantized else tensor.detach()


def _chunks(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Views that cover the tensor in order, each of at most `size` 32-bit or smaller integers. Nothing is copied."""
    count = size // 2 if tensor.element_size() == 8 else size
    if tensor.numel() <= count:
        yield tensor
    elif tensor[0].numel() > count:
        for row in tensor.unbind():
            yield from _chunks(row, size)
    else:
        yield from tensor.split(count // tensor[0].numel())


def _weights(count: int, device: torch.device) -> Tensor:
    """Odd numbers below 2**32, all different. They are scrambled, so that small changes do not cancel each other."""
    weights = torch.arange(count, dtype=torch.int64, device=device)
    for multiplier in (0x2C1B3C6D, 0x297A2D39):  # each step maps 31-bit numbers one to one
        weights.mul_(multiplier).bitwise_and_(2**31 - 1)
        weights.bitwise_xor_(weights >> 15)
    return weights.mul_(2).add_(1)


def _weighted_sum(chunk: Tensor, weights: Tensor) -> Tensor:
    bits = chunk.contiguous().view(-1).view(_INTEGER_OF_SIZE.get(chunk.element_size(), torch.int32))
    return bits.to(torch.int64).mul_(weights[: bits.numel()]).sum()
