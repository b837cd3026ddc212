"""NVIDIA GPUs, and AMD's under a ROCm build of torch."""

import torch
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric.accelerators._torch import TorchAccelerator
from fabric.errors import ConfigError, LaunchError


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


def find_usable_cuda_devices(num_devices: int = -1) -> list[int]:
    """The indices of that many GPUs, or of all, that no other process has locked. This initializes CUDA."""
    present = torch.cuda.device_count()
    if num_devices == 0:
        return []
    if not present or (num_devices != -1 and whole_number("num_devices", num_devices) > present):
        raise ConfigError(f"num_devices={num_devices} was asked for, but this machine has {present} CUDA device(s).")
    usable = []
    for index in range(present):
        try:
            torch.zeros((), device=torch.device("cuda", index))
        except RuntimeError:  # it is in exclusive mode, or full
            continue
        usable.append(index)
        if len(usable) == num_devices:
            return usable
    if num_devices != -1:
        raise LaunchError(f"num_devices={num_devices} was asked for, but only {usable} are free. Ask for fewer.")
    return usable


is_cuda_available = CUDAAccelerator.is_available
num_cuda_devices = CUDAAccelerator.auto_device_count
