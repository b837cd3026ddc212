"""Where a loop runs: the kinds of device."""

from functools import partial
from typing import TYPE_CHECKING

from fabric._lightning import find_name
from fabric.accelerators._names import accelerator_named as accelerator_named
from fabric.accelerators.accelerator import Accelerator
from fabric.accelerators.cpu import CPUAccelerator
from fabric.accelerators.cuda import CUDAAccelerator
from fabric.accelerators.mps import MPSAccelerator
from fabric.accelerators.xla import XLAAccelerator
from fabric.accelerators.xla import device_kind as device_kind
from fabric.accelerators.xla import layout as layout
from fabric.accelerators.xla import split_rows as split_rows

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator", "XLAAccelerator"]

if TYPE_CHECKING:  # Lightning's names, which are imported on first use
    from fabric._lightning.utilities import find_usable_cuda_devices as find_usable_cuda_devices
else:
    __getattr__ = partial(find_name, __name__)
