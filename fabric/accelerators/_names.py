"""Choosing an accelerator by name. Only the chosen one is imported."""

import importlib

import torch

from fabric._core.config.settings import choose_accelerator, registered_device_type
from fabric.accelerators.accelerator import Accelerator

_CLASSES = {
    "cpu": ("cpu", "CPUAccelerator"),
    "cuda": ("cuda", "CUDAAccelerator"),
    "mps": ("mps", "MPSAccelerator"),
    "xla": ("xla", "XLAAccelerator"),
    "tpu": ("xla", "TPUAccelerator"),
}
"""The module and the class of each name."""


def accelerator_named(name: str | None) -> Accelerator:
    """The accelerator of that name or, for None, the fastest that this machine has."""
    registered = registered_device_type()
    if name is None:
        candidates = (accelerator_named(kind) for kind in ("tpu", registered, "cuda", "mps", "cpu") if kind)
        return next(accelerator for accelerator in candidates if accelerator.is_available())
    name = choose_accelerator(name)
    if name in _CLASSES and not name == registered == "tpu":
        module, kind = _CLASSES[name]
        return getattr(importlib.import_module(f"fabric.accelerators.{module}"), kind)()
    from fabric.accelerators._torch import RegisteredAccelerator
    from fabric.accelerators._torch_tpu import TorchTPUAccelerator

    has_torch_tpu_launcher = name == "tpu" and hasattr(torch.get_device_module(name), "distributed")
    return TorchTPUAccelerator() if has_torch_tpu_launcher else RegisteredAccelerator(name)
