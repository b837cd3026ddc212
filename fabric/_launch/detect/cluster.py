"""Reading this process's position in a job from the environment variables that its launcher has set.

Child processes inherit those variables, so they alone do not make a process a rank. The first process to join the job
with them *claims* them, by adding a variable with its own id and their fingerprint. Its descendants see the claim, and
are not ranks. A wrapper script between the launcher and the training script never joins, and so claims nothing. A
launcher that a rank runs sets new values, which no longer match the fingerprint.
"""

import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from fabric._core.config.ranks import Ranks
from fabric._core.config.settings import Config
from fabric._launch.detect.variables import number_in, optional_number
from fabric.errors import ConfigError

if TYPE_CHECKING:
    from fabric._launch.detect.machine_layout import PartialLayout
    from fabric._launch.detect.schedulers import Task

LOOPBACK = "127.0.0.1"
FABRIC_RUN = "fabric run"
LAUNCH = "launch()"
SCRIPTS_GROUP = "init_process_group"
_LAUNCHER = "FABRIC_LAUNCHER"
_CLAIM = "FABRIC_RANK_OWNER"
_SCHEDULER_VARIABLES = (
    "HOROVOD_RANK",
    "JSM_NAMESPACE_RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "SLURM_PROCID",
)
# Some launchers give a process its rank but not the job's size, or the other way round. For each of their variables,
# the lowest value that shows that there is more than one process.
_SIGNS_OF_SEVERAL = {
    **dict.fromkeys(("PMIX_RANK", "PMI_ID", "PMI_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "RANK"), 1),
    **dict.fromkeys(("WORLD_SIZE", "PET_NNODES"), 2),
    "LSF_PM_TASKID": 2,  # a rank, but counted from 1
}


@dataclass(frozen=True)
class Cluster:
    """A job that this process belongs to."""

    launcher: str
    ranks: Ranks
    address: str | None = None
    port: int | None = None
    agent_store: bool = False
    """Whether the launcher serves the store at that address. Otherwise rank 0 does."""
    attempt: int = 0
    """How many times the launcher has restarted the job."""
    job: str = "none"
    """An id that keeps apart the ranks of two jobs that were given the same port."""
    partial_layout: "PartialLayout | None" = field(default=None, compare=False)
    """Set while the machines in `ranks` are a guess. Then all ranks must find them out together, so whether this is
    set may depend only on what is the same for all of them."""

    def environment(self) -> dict[str, str]:
        """The variables that torchrun would set for this rank."""
        values = {
            _LAUNCHER: self.launcher,
            "RANK": self.ranks.global_rank,
            "WORLD_SIZE": self.ranks.world_size,
            "LOCAL_RANK": self.ranks.local_rank,
            "LOCAL_WORLD_SIZE": self.ranks.local_size,
            "GROUP_RANK": self.ranks.node_rank,
            "NODE_RANK": self.ranks.node_rank,
            "GROUP_WORLD_SIZE": self.ranks.num_nodes,
            "MASTER_ADDR": self.address,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": self.agent_store,
            "TORCHELASTIC_RESTART_COUNT": self.attempt,
            "TORCHELASTIC_RUN_ID": self.job,
        }
        return {name: str(value) for name, value in values.items() if value is not None}


_Reader = Callable[[Mapping[str, str]], Cluster]


def detect(env: Mapping[str, str] = os.environ, inherited: bool = False) -> Cluster | None:
    """The job that this process is a rank of, if any. The innermost launcher wins: torchrun under srun is torchrun.

    With `inherited`, a process that a rank has started gets the job of that rank.
    """
    owner, *claimed = env.get(_CLAIM, "").split(",")
    is_child = owner not in ("", str(os.getpid()))
    for read, fingerprint in _launchers(env):
        if inherited or not (is_child and fingerprint in claimed):
            return read(env)
    return None


def sign_of_other_processes(env: Mapping[str, str] = os.environ) -> str | None:
    """For a process that is not a rank: a variable that shows it to be one of several, though not which job's."""
    if _launchers(env):
        return None  # a rank has started it
    for name, number in _SIGNS_OF_SEVERAL.items():
        if env.get(name, "").isdecimal() and int(env[name]) >= number:
            return f"{name}={env[name]}"
    return None


def claim_rank() -> None:
    """Mark the launchers' variables as this process's own, so that its children do not take themselves for ranks."""
    if fingerprints := [fingerprint for _, fingerprint in _launchers(os.environ)]:
        os.environ[_CLAIM] = ",".join([str(os.getpid()), *fingerprints])


def drop_inherited_job() -> None:
    """Before a process that a rank has started launches a job of its own, remove the port and options of the rank's."""
    inherited = detect(inherited=True)
    if inherited is not None and detect() != inherited:
        for name in (*inherited.environment(), *Config().environment()):
            os.environ.pop(name, None)


def _launchers(env: Mapping[str, str]) -> list[tuple[_Reader, str]]:
    """For each launcher whose variables are set, innermost first: how to read them, and a fingerprint of them."""
    found: list[tuple[_Reader, tuple[str, ...]]] = []
    if "RANK" in env and "WORLD_SIZE" in env:
        found.append((_torchrun, ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")))
    if any(name in env for name in _SCHEDULER_VARIABLES):
        from fabric._launch.detect import schedulers

        found += [(partial(_of_task, read_task), names) for read_task, names in schedulers.find(env)]
    return [(read, str(zlib.crc32(ascii([env.get(name) for name in names]).encode()))) for read, names in found]


def _torchrun(env: Mapping[str, str]) -> Cluster:
    """torchrun's variables, which fabric's own launchers set too."""
    rank, size = number_in(env, "RANK"), number_in(env, "WORLD_SIZE")
    cluster = Cluster(
        env.get(_LAUNCHER, "torchrun"),
        Ranks(rank, size),
        env.get("MASTER_ADDR"),
        optional_number(env, "MASTER_PORT"),
        agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=number_in(env, "TORCHELASTIC_RESTART_COUNT", 0),
        job=env.get("TORCHELASTIC_RUN_ID", "none"),
    )
    machines = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    if all(name in env for name in machines):
        return replace(cluster, ranks=Ranks(rank, size, *(number_in(env, name) for name in machines)))

    from fabric._launch.detect.machine_layout import (  # a platform or a job script has set only some
        PartialLayout,
        from_variables,
    )

    ranks, stated = from_variables(env)
    if size not in (1, optional_number(env, "LOCAL_WORLD_SIZE")) and (
        outer := _launcher_of_the_same_ranks(env, cluster)
    ):
        # A job script exports its variables once, so a NODE_RANK there is the first machine's on all of them.
        return replace(
            outer,
            address=cluster.address or outer.address,
            port=cluster.port or outer.port,
            partial_layout=outer.partial_layout or PartialLayout(outer.ranks.local_rank, None, outer.ranks.node_rank),
        )
    return replace(cluster, ranks=ranks, partial_layout=stated)


def _launcher_of_the_same_ranks(env: Mapping[str, str], cluster: Cluster) -> Cluster | None:
    """The job of srun or the like, if RANK and WORLD_SIZE only repeat what that has said."""
    outer_readers = [read for read, _ in _launchers(env)[1:]]
    outer = outer_readers[0](env) if outer_readers else None
    if outer is None or outer.ranks.world_size != cluster.ranks.world_size:
        return None
    if outer.ranks.global_rank == cluster.ranks.global_rank:
        return outer
    if cluster.ranks.global_rank == 0 and cluster.address not in (LOOPBACK, "localhost"):
        raise ConfigError(
            f"RANK=0, but {outer.launcher} has started this process as rank {outer.ranks.global_rank}. A variable that "
            f"is exported before {outer.launcher} is the same in all its tasks. Remove RANK: fabric does not need it."
        )
    return None


def _of_task(read_task: Callable[[Mapping[str, str]], "Task"], env: Mapping[str, str]) -> Cluster:
    """Schedulers set no rendezvous address. The job's id gives a port below those that the system assigns."""
    task = read_task(env)
    address = env.get("MASTER_ADDR", LOOPBACK if task.ranks.num_nodes == 1 else task.first_host)
    port = number_in(env, "MASTER_PORT", 10000 + zlib.crc32(task.job.encode()) % 20000)
    return Cluster(task.launcher, task.ranks, address, port, job=task.job, partial_layout=task.partial_layout)
