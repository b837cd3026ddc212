"""NVIDIA GPUs, and AMD's under a ROCm build of torch."""

import torch
from typing_extensions import override

from fabric.accelerators._torch import TorchAccelerator


class CUDAAccelerator(TorchAccelerator):
    """Runs on CUDA GPUs.

    Example:
        `Fabric(accelerator="cuda" if CUDAAccelerator.is_available() else "cpu")`
    """

    name = "cuda"
    backend = "nccl"
    pins_memory = True
    supports_float64 = True
    has_streams = True

    @staticmethod
    @override
    def is_available() -> bool:
        return torch.cuda.device_count() > 0  # torch.cuda.is_available() would rule out a later fork

    @staticmethod
    @override
    def auto_device_count() -> int:
        return torch.cuda.device_count()

    @override
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()
