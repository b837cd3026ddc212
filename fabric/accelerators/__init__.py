"""Where a loop runs: the kinds of device."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric.accelerators._names import accelerator_named as accelerator_named
    from fabric.accelerators.accelerator import Accelerator
    from fabric.accelerators.cpu import CPUAccelerator
    from fabric.accelerators.cuda import CUDAAccelerator
    from fabric.accelerators.cuda import find_usable_cuda_devices as find_usable_cuda_devices
    from fabric.accelerators.mps import MPSAccelerator
    from fabric.accelerators.xla import XLAAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator", "XLAAccelerator"]

import_on_first_use(
    __name__,
    {
        "Accelerator": ".accelerator",
        "CPUAccelerator": ".cpu",
        "CUDAAccelerator": ".cuda",
        "MPSAccelerator": ".mps",
        "XLAAccelerator": ".xla",
        "accelerator_named": "._names",
        "find_usable_cuda_devices": ".cuda",
    },
    lacking={
        "ACCELERATOR_REGISTRY": "Pass an instance, or the name of any torch.accelerator device, to Fabric.",
        "TPUAccelerator": "Use Fabric(accelerator='tpu').",
    },
)
