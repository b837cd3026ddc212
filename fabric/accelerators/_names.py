"""Choosing an accelerator by name."""

from collections.abc import Callable

from fabric.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator, MPSAccelerator, XLAAccelerator
from fabric.accelerators._xla import TPUAccelerator

_BY_NAME: dict[str, Callable[[], Accelerator]] = {
    "cpu": CPUAccelerator,
    "cuda": CUDAAccelerator,
    "mps": MPSAccelerator,
    "xla": XLAAccelerator,
    "tpu": TPUAccelerator,
}


def accelerator_named(name: str | None) -> Accelerator:
    """The accelerator of that name or, for None, the fastest that this machine has."""
    if name is None:
        return next(found for kind in ("tpu", "cuda", "mps", "cpu") if (found := _BY_NAME[kind]()).is_available())
    return _BY_NAME[name]()
