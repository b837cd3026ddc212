"""Every device that torch drives through `torch.accelerator`: CUDA, MPS, XPU, NPUs and other plug-ins.

`torch.accelerator` has no call for random state or product names, so those go to the device's own module, such as
`torch.cuda` or `torch.npu`, where all makers use the same function names.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from fabric._core.process.spans import Event
from fabric.accelerators.accelerator import Accelerator


class TorchAccelerator(Accelerator):
    """The implementation that all `torch.accelerator` devices share. A subclass gives the `name`."""

    has_streams = False
    """Whether the device has streams and events, so that copies can run beside its other work."""

    @staticmethod
    @override
    def is_available() -> bool:
        return torch.accelerator.device_count() > 0  # torch.accelerator.is_available() would rule out a later fork

    @staticmethod
    @override
    def auto_device_count() -> int:
        return torch.accelerator.device_count()

    @property
    def _module(self) -> Any:
        return torch.get_device_module(self.name)

    @override
    def select(self, device: torch.device) -> torch.device | None:
        torch.accelerator.set_device_index(device)
        return None

    @override
    def model(self, device: torch.device) -> str:
        if hasattr(self._module, "get_device_name"):
            return self._module.get_device_name(device)
        return self.name

    @override
    def random_state(self, device: torch.device) -> Tensor:
        return self._module.get_rng_state(device)

    @override
    def set_random_state(self, device: torch.device, state: Tensor) -> None:
        self._module.set_rng_state(state, device)

    @override
    def seed(self, device: torch.device, seed: int) -> None:
        with torch.accelerator.device_index(device.index):
            self._module.manual_seed(seed)

    @override
    def wait(self, device: torch.device) -> None:
        torch.accelerator.synchronize(device)

    @override
    def record_event(self, device: torch.device) -> Event:
        if not self.has_streams:
            return super().record_event(device)
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
        return event

    @override
    def peak_memory(self, device: torch.device) -> int | None:
        if hasattr(self._module, "max_memory_allocated"):
            return self._module.max_memory_allocated(device)
        return None

    @override
    def to_device_async(self, batch: Any, device: torch.device) -> Callable[[], Any]:
        if not self.has_streams:
            return super().to_device_async(batch, device)
        from fabric.accelerators._prefetch import prefetch

        return prefetch(batch, device)

    @override
    def to_host_async(self, tensor: Tensor) -> Callable[[bool], Tensor | None]:
        if not self.has_streams or tensor.device.type != self.name:
            return super().to_host_async(tensor)
        from fabric._core.tensors.forks import never_free_in_child

        copy = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor.detach(), non_blocking=True)
        never_free_in_child(copy)
        copied = torch.accelerator.current_stream(tensor.device).record_event()

        def read(wait: bool) -> Tensor | None:
            if copied.query():
                return copy
            if not wait:
                return None
            copied.synchronize()
            return copy

        return read


class RegisteredAccelerator(TorchAccelerator):
    """A device that has no class of its own here, described by what it has registered with torch."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_streams = hasattr(self._module, "Stream") and hasattr(self._module, "Event")
        self.pins_memory = self.has_streams
        if dist.is_available() and name in dist.Backend.default_device_backend_map:
            self.backend = dist.get_default_backend_for_device(name)
