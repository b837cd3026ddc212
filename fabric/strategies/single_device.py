"""One process on one device."""

from typing import Any

import torch
from torch import nn
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._comm.join import group
from fabric._launch.detect.cluster import FABRIC_RUN, Cluster
from fabric._parallel.grad_sync import GradSync
from fabric.accelerators import Accelerator
from fabric.strategies.strategy import Strategy


class SingleDeviceStrategy(Strategy):
    """Runs in this process alone, even inside a larger job.

    Args:
        device: The device, such as `"cuda:1"`. By default the one that `Fabric`'s arguments choose.

    Example:
        ```python
        fabric = Fabric(strategy=SingleDeviceStrategy("cuda:1"))
        ```
    """

    name = "single"
    is_single_device = True

    def __init__(self, device: torch.device | str | int | None = None, **unknown: Any) -> None:
        self._take_lightnings_arguments(unknown)
        self.device = None if device is None else torch.device(device)

    @override
    def supports(self, accelerator: Accelerator) -> bool:
        return True

    @override
    def connect(self, cluster: Cluster | None) -> Communicator:
        if cluster is not None and cluster.launcher in (FABRIC_RUN, "torchrun"):
            # Under these launchers, other libraries expect torch's process group to exist.
            group.join(cluster, self.root_device, self.accelerator.backend, self.timeout)
        return Communicator.local(self.root_device)

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        return GradSync(module)

    @override
    def describe(self) -> str:
        return f"1 process on {self.root_device}, {self.precision.precision}"
