"""Data parallelism over Horovod."""

from typing import Any

from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._comm.join import horovod
from fabric._core.config.optional import is_installed
from fabric._core.config.settings import refuse_arguments
from fabric._launch.detect.cluster import FABRIC_RUN, Cluster
from fabric.errors import ConfigError
from fabric.strategies.strategy import LIGHTNING_HINTS, Strategy


class HorovodStrategy(Strategy):
    """Every rank holds the whole model, and Horovod averages the gradients. Start the script with `horovodrun`.

    Example:
        ```python
        fabric = Fabric(strategy="horovod")  # horovodrun -np 2 python train.py
        ```
    """

    name = "horovod"

    def __init__(self, **unknown: Any) -> None:
        refuse_arguments("HorovodStrategy", unknown, LIGHTNING_HINTS)

    @override
    def check_settings(self) -> None:
        if not is_installed("horovod"):
            raise ConfigError(
                "strategy='horovod' needs Horovod, which is not installed. The Horovod page of the docs says how to "
                "build it. strategy='ddp' does the same work without it."
            )
        if self.world_size > 1 and (self.cluster is None or self.cluster.launcher in (FABRIC_RUN, "torchrun")):
            raise ConfigError(
                f"strategy='horovod' on {self.world_size} ranks needs Horovod's launcher. "
                f"Run `horovodrun -np {self.world_size} python SCRIPT`, or use strategy='ddp'."
            )

    @override
    def connect(self, cluster: Cluster | None) -> Communicator:
        comm = horovod.join(self.root_device)
        if (comm.rank, comm.size) != (self.global_rank, self.world_size):
            raise ConfigError(
                f"This process is rank {self.global_rank} of {self.world_size} to its launcher, but rank "
                f"{comm.rank} of {comm.size} to Horovod. Start the script with `horovodrun`."
            )
        return comm
