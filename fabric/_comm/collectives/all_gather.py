"""The collectives that stack the ranks' tensors, and the sum that is their backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor

from fabric._comm.collectives.checks import check_same, checked_exchange
from fabric._comm.collectives.gradients import AllGather, Collective
from fabric._comm.collectives.reduce_and_broadcast import Leaves, accumulation_dtype, resolved
from fabric._comm.transports.base import Transport
from fabric._core.tensors.flat import as_bytes, flatten

_SUMMED_BY_EACH_RANK_BYTES = 2**17  # up to this total, a checked sum on the CPU needs no collective


def all_gather(transport: Transport, leaves: Leaves, sync_grads: bool, sum_gradient: Collective) -> Any:
    """The data with every leaf stacked on a new first axis. As in Lightning, one process adds no axis."""
    tensors = [tensor if sync_grads else tensor.detach() for tensor in leaves.tensors]
    if transport.size == 1:
        return leaves.replaced(dict(enumerate(tensors)))
    check_same(transport, leaves.on_cpu, leaves.layout.digest, leaves.describe)
    results = {}
    for indices in leaves.layout.indices_by_dtype:
        group = [tensors[index] for index in indices]
        stack: Collective = transport.all_gather
        if group[0].is_cpu and not leaves.on_cpu:
            stack = functools.partial(checked_all_gather_tensor, transport, subject="the Python floats")
        if len(group) == 1 and not group[0].requires_grad:  # the usual case, which needs no copy on either side
            results[indices[0]] = stack(resolved(group[0]).contiguous())
            continue
        rows = AllGather.apply(flatten(group), stack, sum_gradient, transport.rank)
        parts = rows.split([tensor.numel() for tensor in group], dim=1)
        for index, tensor, part in zip(indices, group, parts, strict=True):
            results[index] = part.reshape(transport.size, *tensor.shape).clone()
    return leaves.replaced(results)


def checked_all_gather_tensor(transport: Transport, tensor: Tensor, subject: str) -> Tensor:
    """The ranks' small tensors, stacked, provided that all ranks name the same `subject`.

    On the CPU they travel inside the check's own message, and so never meet DDP's buckets in its process group.
    """
    tensor = tensor.detach().contiguous()
    description = _describe(subject, tensor)
    if not tensor.is_cpu:
        check_same(transport, False, description, lambda: description)
        return transport.all_gather(tensor)
    payloads = checked_exchange(transport, description, as_bytes(tensor).numpy().tobytes(), lambda: description)
    rows = tensor.new_empty(transport.size, *tensor.shape)
    as_bytes(rows).numpy().data[:] = b"".join(payloads)
    return rows


def checked_sum(transport: Transport, tensor: Tensor, subject: str) -> Tensor:
    """The sum of the ranks' tensors, as a new one, provided that all ranks name the same `subject`."""
    dtype = accumulation_dtype(tensor.dtype, "sum")
    if tensor.is_cpu and tensor.nbytes * transport.size <= _SUMMED_BY_EACH_RANK_BYTES:
        total = checked_all_gather_tensor(transport, resolved(tensor), subject).sum(0, dtype=dtype)
    else:
        description = _describe(subject, tensor)
        check_same(transport, tensor.is_cpu, description, lambda: description)
        total = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        transport.all_reduce(total, "sum")
    return total.to(tensor.dtype)


def _describe(subject: str, tensor: Tensor) -> list[str]:
    return [f"{subject} is {tensor.dtype} of shape {list(tensor.shape)}"]
