"""Keeping the buffers of a model's replicas equal."""

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private
from fabric._core.tensors.shards import to_local
from fabric._parallel.placement import Slot

_SAME_BUFFERS = (
    "A buffer in the state dict is copied from rank 0 after each backward pass, so it needs one shape on all ranks. "
    "Register a cache with persistent=False."
)


def broadcast(slots_by_name: dict[str, Slot], comm: Communicator) -> None:
    """Give every rank the buffers that rank 0 now has in these slots."""
    places = {name: (torch_private.buffer_slots(owner), key) for name, (owner, key) in slots_by_name.items()}
    buffers = {name: slots[key] for name, (slots, key) in places.items() if key in slots and slots[key] is not None}

    def describe() -> list[str]:
        return [f"the buffer {name!r} is {b.dtype} of shape {list(b.shape)}" for name, b in buffers.items()]

    comm.check_same([(buffer.shape, buffer.dtype) for buffer in buffers.values()], describe, _SAME_BUFFERS)
    local_buffers = map(to_local, buffers.values())
    comm.broadcast_coalesced(plain for buffer in local_buffers for plain in torch_private.inner_tensors(buffer))
