"""Lightning's way to describe a launcher that is not detected: an object that answers questions about it."""

import os
from dataclasses import replace
from typing import Protocol

from fabric._core.process import exit_hooks
from fabric._launch.detect.cluster import FABRIC_RUN, LAUNCH, Cluster
from fabric._launch.detect.machine_layout import PartialLayout


class ClusterEnvironment(Protocol):
    """Tells a Fabric its place in a job. Subclass this, or pass one of Lightning's classes of this name.

    If it has Lightning's `set_global_rank`, `set_world_size`, `validate_settings` or `teardown`, they are called too.

    Example:
        ```python
        class Scheduler(ClusterEnvironment):
            creates_processes_externally = True
            main_address, main_port = "10.0.0.1", 29400

            def world_size(self):
                return int(os.environ.get("TASK_COUNT", 1))

            def global_rank(self):
                return int(os.environ.get("TASK_INDEX", 0))

            def local_rank(self):
                return 0

            def node_rank(self):
                return self.global_rank()
        ```
    """

    @property
    def creates_processes_externally(self) -> bool:
        """Whether a process has been started for each rank. Otherwise `launch()` starts this machine's."""

    @property
    def main_address(self) -> str:
        """The machine of rank 0."""

    @property
    def main_port(self) -> int:
        """A free port there."""

    def world_size(self) -> int:
        """The number of ranks in the job."""

    def global_rank(self) -> int:
        """This process's index in the job."""

    def local_rank(self) -> int:
        """This process's index on its machine."""

    def node_rank(self) -> int:
        """This machine's index in the job."""


def describes_cluster(plugin: object) -> bool:
    """Whether a plugin has all the members of a `ClusterEnvironment`. None of its properties is evaluated."""
    members = {name for name in vars(ClusterEnvironment) if not name.startswith("_")}
    return not isinstance(plugin, type) and members <= set(dir(plugin))


def cluster_of(
    environment: ClusterEnvironment, detected: Cluster | None, devices: int | None, num_nodes: int | None
) -> Cluster | None:
    """The job that `environment` describes, given what was detected and the Fabric's arguments."""
    if devices is not None and hasattr(environment, "validate_settings"):
        environment.validate_settings(devices, num_nodes or (detected.ranks.num_nodes if detected else 1))
    if hasattr(environment, "teardown"):
        exit_hooks.at_end(environment.teardown)
    if detected is not None:
        _set_rank_and_size(environment, detected.ranks.global_rank, detected.ranks.world_size)
        if detected.launcher in (FABRIC_RUN, LAUNCH):
            return detected
    elif devices is not None:
        rank = environment.node_rank() * devices + environment.local_rank()
        _set_rank_and_size(environment, rank, devices * (num_nodes or 1))

    if not environment.creates_processes_externally:
        if detected is None and (num_nodes or 1) > 1:  # launch() reads these
            os.environ["MASTER_ADDR"] = environment.main_address
            os.environ["MASTER_PORT"] = str(environment.main_port)
            os.environ["NODE_RANK"] = str(environment.node_rank())
        return detected

    rank, size = environment.global_rank(), environment.world_size()
    stated = PartialLayout(environment.local_rank(), node_rank=environment.node_rank())
    cluster = Cluster(
        type(environment).__name__,
        stated.guess(rank, size),
        environment.main_address,
        int(environment.main_port),
        partial_layout=stated if size > 1 else None,
    )
    if detected is not None and detected.port == cluster.port:  # torchrun may be serving the store there
        return replace(cluster, agent_store=detected.agent_store, attempt=detected.attempt, job=detected.job)
    return cluster


def _set_rank_and_size(environment: ClusterEnvironment, rank: int, size: int) -> None:
    """Lightning's default environment knows only what it is told. Those that know better ignore it."""
    if hasattr(environment, "set_global_rank"):
        environment.set_global_rank(rank)
    if hasattr(environment, "set_world_size"):
        environment.set_world_size(size)
