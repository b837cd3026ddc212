"""One process on one device."""

from typing import Any

import torch
from torch import nn

from fabric._comm import group
from fabric._comm.channel import Channel
from fabric._comm.transport import LocalTransport
from fabric._comm.watch import Watch
from fabric._core.config import refuse_arguments
from fabric._launch.cluster import FABRIC_RUN, Cluster
from fabric.strategies import _empty, _placing
from fabric.strategies._base import Strategy
from fabric.strategies._spread import Spread


class SingleDeviceStrategy(Strategy):
    """Runs in this process alone, even inside a larger job.

    Args:
        device: The device, such as `"cuda:1"`. By default the one that `Fabric`'s arguments choose.
    """

    name = "single"
    runs_on = None

    def __init__(self, device: torch.device | str | None = None, **unknown: Any) -> None:
        refuse_arguments("SingleDeviceStrategy", unknown, {})
        self.device = None if device is None else torch.device(device)

    def connect(self, cluster: Cluster | None) -> Channel:
        if cluster is not None and cluster.launcher in (FABRIC_RUN, "torchrun"):
            group.join(
                cluster, self.root_device, self.accelerator.backend, group.DEFAULT_TIMEOUT
            )  # for other libraries
        return Channel(LocalTransport(), Watch())

    def spread(self, module: nn.Module, move: bool) -> Spread:
        if move:
            _placing.move(module, self.root_device)
        empty = _empty.fill(module, self.root_device, self.comm.transport)
        spread = Spread(module)
        spread.empty = empty
        return spread
