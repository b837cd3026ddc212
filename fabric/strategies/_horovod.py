"""Data parallelism over Horovod."""

from importlib.util import find_spec
from typing import Any

from torch import nn

from fabric._comm import horovod
from fabric._comm.channel import Channel
from fabric._core.config import refuse_arguments
from fabric._launch.cluster import Cluster
from fabric.errors import ConfigError
from fabric.strategies import _empty, _placing
from fabric.strategies._base import Strategy
from fabric.strategies._parallel import LIGHTNING_HINTS
from fabric.strategies._spread import Replicated, Spread


class HorovodStrategy(Strategy):
    """Every rank holds the whole model, and Horovod averages the gradients. Start the script with `horovodrun`."""

    name = "horovod"

    def __init__(self, **unknown: Any) -> None:
        refuse_arguments("HorovodStrategy", unknown, LIGHTNING_HINTS)

    def bound(self) -> None:
        if find_spec("horovod") is None:
            raise ConfigError(
                "strategy='horovod' needs Horovod, which is not installed. The Horovod page of the docs says how to "
                "build it. strategy='ddp' does the same work without it."
            )
        if self.world_size > 1 and (self.cluster is None or self.cluster.launcher in ("fabric run", "torchrun")):
            raise ConfigError(
                f"strategy='horovod' on {self.world_size} ranks needs Horovod's launcher. "
                f"Run `horovodrun -np {self.world_size} python SCRIPT`, or use strategy='ddp'."
            )

    def connect(self, cluster: Cluster | None) -> Channel:
        channel = horovod.join()
        if (channel.rank, channel.size) != (self.global_rank, self.world_size):
            raise ConfigError(
                f"This process is rank {self.global_rank} of {self.world_size} to its launcher, but rank "
                f"{channel.rank} of {channel.size} to Horovod. Start the script with `horovodrun`."
            )
        return channel

    def spread(self, module: nn.Module, move: bool) -> Spread:
        if move:
            _placing.move(module, self.root_device)
        _placing.start_equal(module, self.comm)
        empty = _empty.fill(module, self.root_device, self.comm.transport)
        spread = Replicated(module, self.comm.transport)
        spread.empty = empty
        return spread

    def replicate(self, module: nn.Module) -> Spread:
        _placing.start_equal(module, self.comm)
        return Replicated(module, self.comm.transport, at_step=True)
