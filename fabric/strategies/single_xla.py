"""One process on one XLA device."""

from typing import Any

import torch

from fabric.strategies.single_device import SingleDeviceStrategy


class SingleDeviceXLAStrategy(SingleDeviceStrategy):
    """`SingleDeviceStrategy` on an XLA device, which may be given by its index."""

    def __init__(self, device: torch.device | str | int = 0, **arguments: Any) -> None:
        super().__init__(torch.device("xla", device) if isinstance(device, int) else device, **arguments)
