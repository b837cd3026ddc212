"""Choosing an accelerator by name."""

from collections.abc import Callable

import torch

from fabric._core.config import choose_accelerator, registered_device_type
from fabric.accelerators._torch import RegisteredAccelerator
from fabric.accelerators._torch_tpu import TorchTPUAccelerator
from fabric.accelerators.accelerator import Accelerator
from fabric.accelerators.cpu import CPUAccelerator
from fabric.accelerators.cuda import CUDAAccelerator
from fabric.accelerators.mps import MPSAccelerator
from fabric.accelerators.xla import TPUAccelerator, XLAAccelerator

_CLASSES: dict[str, Callable[[], Accelerator]] = {
    "cpu": CPUAccelerator,
    "cuda": CUDAAccelerator,
    "mps": MPSAccelerator,
    "xla": XLAAccelerator,
    "tpu": TPUAccelerator,
}


def accelerator_named(name: str | None) -> Accelerator:
    """The accelerator of that name or, for None, the fastest that this machine has."""
    registered = registered_device_type()
    if name is None:
        candidates = (accelerator_named(kind) for kind in ("tpu", registered, "cuda", "mps", "cpu") if kind)
        return next(accelerator for accelerator in candidates if accelerator.is_available())
    name = choose_accelerator(name)
    if name == registered == "tpu":
        has_torch_tpu_launcher = hasattr(torch.get_device_module(name), "distributed")
        return TorchTPUAccelerator() if has_torch_tpu_launcher else RegisteredAccelerator(name)
    return _CLASSES[name]() if name in _CLASSES else RegisteredAccelerator(name)
