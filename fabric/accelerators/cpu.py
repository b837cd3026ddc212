"""The CPU, where a device is a process."""

import resource
import sys

import torch
from typing_extensions import override

from fabric._core.config.settings import Devices
from fabric.accelerators.accelerator import Accelerator
from fabric.errors import ConfigError


class CPUAccelerator(Accelerator):
    """Runs on the CPU. `devices` is a number of processes.

    Example:
        `Fabric(accelerator=CPUAccelerator(), devices=2)` runs two ranks.
    """

    name = "cpu"
    supports_float64 = True

    @staticmethod
    @override
    def is_available() -> bool:
        return True

    @staticmethod
    @override
    def auto_device_count() -> int:
        return 1

    @override
    def devices(self, wanted: Devices) -> list[torch.device]:
        if not isinstance(wanted, int):
            raise ConfigError(
                f"devices={list(wanted)} names device indices, which the CPU does not have. "
                f"Give a number of processes, such as devices={len(wanted)}."
            )
        return [torch.device("cpu")] * max(wanted, 1)

    @override
    def peak_memory(self, device: torch.device) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
