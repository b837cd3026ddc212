"""The GPU of Apple silicon."""

import torch
from typing_extensions import override

from fabric.accelerators._torch import TorchAccelerator
from fabric.errors import ConfigError


class MPSAccelerator(TorchAccelerator):
    """Runs on Apple silicon's one GPU.

    Example:
        `Fabric(accelerator="mps" if MPSAccelerator.is_available() else "cpu")`
    """

    name = "mps"

    @staticmethod
    @override
    def is_available() -> bool:
        return torch.backends.mps.is_available()

    @staticmethod
    @override
    def auto_device_count() -> int:
        return 1

    @override
    def check_precision(self, name: str) -> None:
        if name == "64-true":
            raise ConfigError("precision='64-true' cannot run on mps, which has no float64. Use accelerator='cpu'.")

    @override
    def select(self, device: torch.device) -> None:
        """There is only one device to choose from."""
