"""The GPU of Apple silicon."""

import torch
from torch import Tensor

from fabric._core.precision import Precision
from fabric.accelerators._base import Accelerator
from fabric.errors import ConfigError


class MPSAccelerator(Accelerator):
    """Runs on Apple silicon's one GPU."""

    name = "mps"

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return 1

    def check(self, precision: Precision) -> None:
        if precision.dtype == torch.float64:
            raise ConfigError("precision='64-true' cannot run on mps, which has no float64. Use accelerator='cpu'.")

    def random_state(self, device: torch.device) -> Tensor:
        return torch.mps.get_rng_state()

    def set_random_state(self, device: torch.device, state: Tensor) -> None:
        torch.mps.set_rng_state(state)

    def seed(self, device: torch.device, seed: int) -> None:
        torch.mps.manual_seed(seed)

    def wait(self, device: torch.device) -> None:
        torch.mps.synchronize()
