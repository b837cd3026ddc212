"""Copying the next batch to the device while the current step runs.

The batch is moved by `tree.move`, so an object's own `.to` method decides what moves. The mode `Uploads` redirects
each host-to-device copy that this makes: the source is pinned, and the copy runs on a side stream. Everything else
that a `.to` method does runs on the caller's stream, as it would without fabric.

The invariant: no work on the caller's stream touches a copied tensor before that stream waits for the side stream.
The wait is between streams, so the host never blocks.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core.tensors import tree
from fabric._core.tensors.forks import never_free_in_child
from fabric._core.tensors.uploads import Uploader, Uploads


def prefetch(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start the copies. Returns a function that gives the batch, ready for use on the current stream."""
    uploads = _SideStreamUploader(device)
    with Uploads(device, uploads):
        moved = tree.move(batch, device)

    def ready_batch() -> Any:
        uploads.hand_over()
        return moved

    return ready_batch


class _SideStreamUploader(Uploader):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_flight: list[Tensor] = []
        self._copied = torch.Event(device.type)

    @override
    def upload(self, copy: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        if not _can_pin(tensor):
            return copy(tensor)
        with _side_stream(self._device, threading.get_ident()) as stream:
            self._in_flight.append(copy(_pinned(tensor)))
            self._copied.record(stream)
        return self._in_flight[-1]

    @override
    def before_other_call(self, func: Callable[..., Any], arguments: Any) -> None:
        reads_attribute = getattr(func, "__name__", None) == "__get__"  # such as `.device` or `.shape`
        if self._in_flight and not reads_attribute and _has_device_tensor(arguments):
            self.hand_over()

    def hand_over(self) -> None:
        """Make the tensors that were copied so far safe to use on the current stream."""
        if not self._in_flight:
            return
        stream = torch.accelerator.current_stream(self._device)
        stream.wait_event(self._copied)
        for tensor in self._in_flight:
            tensor.record_stream(stream)  # or its memory could be reused while the step still reads it
            never_free_in_child(tensor)
        self._in_flight = []


def _can_pin(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    holds_own_values = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__  # a quantized weight does not
    return is_dense and holds_own_values and not tensor.requires_grad


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.is_pinned():
        return tensor
    if type(tensor) is not Tensor:  # such as torchvision's Image, which keeps its class through few operations
        is_expanded = 0 in tensor.stride()
        return tensor if is_expanded else tensor.pin_memory()
    # Unlike `pin_memory()`, this also works for an expanded tensor, and leaves out the gaps of a sliced one.
    return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)


def _has_device_tensor(arguments: Any) -> bool:
    return any(isinstance(leaf, Tensor) and not leaf.is_cpu for _, leaf in tree.leaves(arguments))


@functools.cache
def _side_stream(device: torch.device, thread: int) -> torch.Stream:
    """Each thread has its own, because a `torch.Stream` remembers which stream to return to after its `with` block."""
    return torch.Stream(device)
