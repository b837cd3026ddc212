"""A *round* is one start of all ranks of a `fabric run` job, until they have ended.

This file has the case of one machine. `fixed_machines.py` extends it to several, and `elastic_machines.py` to machines
that come and go.
"""

import os
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from fabric._core.config.ranks import Ranks
from fabric._launch.detect import job_identity
from fabric._launch.detect.cluster import FABRIC_RUN, Cluster
from fabric._launch.detect.rendezvous import reserve_port
from fabric._launch.supervise.failure import Failure


@dataclass(frozen=True)
class Options:
    """The command's options that shape the job."""

    local_size: int
    num_nodes: int | range
    node_rank: int
    address: str
    port: int | None
    max_restarts: int
    grace_period: float

    def common_flags(self) -> str:
        """The flags that must be equal on all machines."""
        nodes = f"{self.num_nodes[0]}:{self.num_nodes[-1]}" if isinstance(self.num_nodes, range) else self.num_nodes
        return f"--num-nodes {nodes} --devices {self.local_size} --max-restarts {self.max_restarts}"

    def clusters(self, node: int, num_nodes: int, address: str, port: int, restarts: int, job: str) -> list[Cluster]:
        """The position of each of this machine's ranks. Unless the job is on one machine, the command has the store."""
        cluster = partial(
            Cluster, address=address, port=port, agent_store=self.num_nodes != 1, attempt=restarts, job=job
        )
        size = self.local_size
        return [cluster(FABRIC_RUN, Ranks.on_node(rank, size, node, num_nodes)) for rank in range(size)]


class Round:
    """This machine's part in a round."""

    def __init__(self, clusters: list[Cluster], received: list[int]) -> None:
        self.clusters = clusters
        self._received = received
        self.change: str | None = None
        """Set if the round has ended because a machine is joining or leaving, which costs no restart."""
        self.is_last = False
        """Set if another machine has ended the job."""

    def signals(self) -> list[int]:
        """The signals for this machine's ranks."""
        return self._received

    def failure(self) -> Failure | None:
        """What has gone wrong on another machine so far."""
        return None

    def conclude(self, own_failure: Failure | None) -> Failure | None:
        """Given how the round has ended on this machine, wait for the others, and return its first failure."""
        return own_failure


class Machines(Protocol):
    """The machines of a job. Constructing one joins them."""

    identity: str
    """See `job_identity.py`."""

    def next_round(self, restarts: int, received: list[int]) -> Round | Failure | None:
        """Wait for a round. If there will be none, return why: None if the job has ended well."""

    def close(self, failure: Failure | None) -> None:
        """Leave the job, which has ended like this."""


class OneMachine:
    """A job that has only this machine, where rank 0 serves the store on loopback."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._port_holder = reserve_port(options.port)
        self._job = os.urandom(8).hex()
        self.identity = job_identity.new()

    def next_round(self, restarts: int, received: list[int]) -> Round:
        """There is nobody to wait for."""
        address, port = self._port_holder.getsockname()
        return Round(self._options.clusters(0, 1, address, port, restarts, self._job), received)

    def close(self, failure: Failure | None) -> None:
        """Free the port."""
        self._port_holder.close()
