"""TPUs, and anything else that torch_xla drives."""

from fabric.accelerators._base import Accelerator


class XLAAccelerator(Accelerator):
    name = "xla"
