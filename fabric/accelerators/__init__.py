"""Where a loop runs: the kinds of device."""

from fabric.accelerators._base import Accelerator
from fabric.accelerators._cpu import CPUAccelerator
from fabric.accelerators._cuda import CUDAAccelerator
from fabric.accelerators._mps import MPSAccelerator
from fabric.accelerators._xla import XLAAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator", "XLAAccelerator"]
