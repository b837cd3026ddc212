"""The collectives over shared memory in which a rank has other data for each of the others.

In a round, a rank's slot has an equal place for each other rank. What it has for itself never enters the slot.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fabric._comm.transports.shared_memory import SLOT_BYTES, SharedMemory, SharedMemoryTransport, reduce_in_order
from fabric.errors import MismatchError


def reduce_scatter(memory: SharedMemory, output: Tensor, tensor: Tensor, is_mean: bool) -> None:
    """Sum, in rank order, the part that each rank's `tensor` has for this one."""
    own, size, length = memory.rank, memory.size, output.numel()
    output, tensor, step = output.view(-1), tensor.view(-1), _place_length(tensor, size)
    for done in range(0, length, step):
        count = min(step, length - done)
        result = output.narrow(0, done, count)
        slots = memory.slots_like(result, copies=size - 1)
        parts = [tensor.narrow(0, rank * length + done, count) for rank in range(size)]
        for rank in _others(memory):
            slots[own].narrow(0, _place(own, rank) * count, count).copy_(parts[rank])
        memory.barrier(b"reduce_scatter", tensor.nbytes)
        for rank in _others(memory):
            parts[rank] = slots[rank].narrow(0, _place(rank, own) * count, count)
        reduce_in_order("sum", parts, result)
        if is_mean:
            result.div_(size)


def all_to_all(
    transport: SharedMemoryTransport,
    output: Tensor,
    tensor: Tensor,
    output_splits: Sequence[int] | None,
    input_splits: Sequence[int] | None,
) -> None:
    """Send each rank its rows of `tensor`, and put those that arrive into `output`, in rank order."""
    memory, own, size = transport.memory, transport.rank, transport.size
    sent, received = _parts(tensor, input_splits, size), _parts(output, output_splits, size)
    is_even = input_splits is None and output_splits is None
    longest = sent[0].numel() if is_even else _longest_part(transport, sent, received)
    received[own].copy_(sent[own])
    step = _place_length(tensor, size)
    for done in range(0, longest, step):
        slots = memory.slots_like(tensor.new_empty(()), copies=step * (size - 1))
        for rank in _others(memory):
            chunk = sent[rank][done : done + step]
            slots[own].narrow(0, _place(own, rank) * step, chunk.numel()).copy_(chunk)
        memory.barrier(b"all_to_all", longest * tensor.element_size())
        for rank in _others(memory):
            chunk = received[rank][done : done + step]
            chunk.copy_(slots[rank].narrow(0, _place(rank, own) * step, chunk.numel()))


def _parts(tensor: Tensor, splits: Sequence[int] | None, size: int) -> list[Tensor]:
    """A flat view for each rank."""
    rows = [len(tensor) // size] * size if splits is None else list(splits)
    return [part.view(-1) for part in tensor.split_with_sizes(rows)]


def _longest_part(transport: SharedMemoryTransport, sent: list[Tensor], received: list[Tensor]) -> int:
    """The most elements that any rank sends to any other, on which the number of rounds depends."""
    own = torch.tensor([[part.nbytes for part in parts] for parts in (sent, received)], device="cpu")
    sends, expects = transport.all_gather(own).unbind(1)
    if not torch.equal(sends, expects.T):
        raise MismatchError(
            f"In an all-to-all, the ranks {list(transport.watchdog.members)} send each other {sends.tolist()} bytes, "
            f"but expect {expects.T.tolist()}. Every rank must use the same model, with the same dtypes."
        )
    return int(sends.fill_diagonal_(0).max()) // sent[0].element_size()


def _place_length(tensor: Tensor, size: int) -> int:
    """How many elements a rank can send to each of the others in one round."""
    return SLOT_BYTES // tensor.element_size() // (size - 1)


def _place(sender: int, receiver: int) -> int:
    """Which place in the sender's slot is the receiver's."""
    return receiver if receiver < sender else receiver - 1


def _others(memory: SharedMemory) -> list[int]:
    return [rank for rank in range(memory.size) if rank != memory.rank]
