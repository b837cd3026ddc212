"""Which ranks share a machine, when the launcher says so only in part, or not at all.

Until the job starts, each rank has a guess. At the start every rank tells rank 0 which machine it is on and what the
launcher did state, and rank 0 hands each its position. What was stated always stands.
"""

import contextlib
import json
import math
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fabric._core.config.ranks import Ranks
from fabric._launch.detect.variables import number_in, optional_number
from fabric.errors import ConfigError

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class PartialLayout:
    """What a launcher has said of one rank's machine. None stands for what it has not."""

    local_rank: int | None = None
    local_size: int | None = None
    node_rank: int | None = None

    def guess(self, rank: int, size: int, likely_local_size: int = 1) -> Ranks:
        """The rank's position, if ranks are numbered machine by machine, and the other machines are like its own."""
        if self.node_rank and self.local_rank is not None:
            likely_local_size = (rank - self.local_rank) // self.node_rank
        local_size = self.local_size or max(likely_local_size, (self.local_rank or 0) + 1)
        local_rank = rank % local_size if self.local_rank is None else self.local_rank
        first_here = max(rank - local_rank, 0)
        node_rank = math.ceil(first_here / local_size) if self.node_rank is None else self.node_rank
        later_machines = math.ceil(max(size - first_here - local_size, 0) / local_size)
        return Ranks(rank, size, local_rank, local_size, node_rank, node_rank + 1 + later_machines)


def from_variables(env: Mapping[str, str]) -> tuple[Ranks, PartialLayout | None]:
    """A position from some of torchrun's variables. If its machines are a guess, also what the variables do state."""
    rank, size, address = number_in(env, "RANK"), number_in(env, "WORLD_SIZE"), env.get("MASTER_ADDR")
    node_rank = optional_number(env, "GROUP_RANK" if "GROUP_RANK" in env else "NODE_RANK")
    stated = PartialLayout(optional_number(env, "LOCAL_RANK"), optional_number(env, "LOCAL_WORLD_SIZE"), node_rank)
    if size in (1, stated.local_size):
        return replace(stated, node_rank=None).guess(rank, size), None
    _check_one_process_for_each_rank(env, size)
    is_loopback = address in (None, "127.0.0.1", "::1")
    if is_loopback and stated.local_size is None and node_rank is None and "KUBERNETES_SERVICE_HOST" not in env:
        return replace(stated, local_size=size).guess(rank, size), None
    # Kubeflow may call its first pod "localhost". Any other rank that does so is on the first machine.
    is_first_pod = rank == 0 and stated.local_rank is None
    is_local = (is_loopback or address == "localhost") and not is_first_pod and not node_rank
    return stated.guess(rank, size, size if is_local else 1), stated


def _check_one_process_for_each_rank(env: Mapping[str, str], size: int) -> None:
    """With `nprocPerNode`, Kubeflow's WORLD_SIZE counts processes, while its RANK counts pods."""
    pods = env.get("PET_NNODES", "")
    if "LOCAL_RANK" not in env and env.get("PET_NODE_RANK") == env["RANK"] and pods.isdecimal() and int(pods) < size:
        raise ConfigError(
            f"WORLD_SIZE={size}, but Kubeflow has started only one process in each of PET_NNODES={pods} pods. "
            "Run the script with torchrun there, or leave nprocPerNode out of the job."
        )


def find(store: "Store", ranks: Ranks, stated: PartialLayout, wait_for_key: Callable[[str], None]) -> Ranks:
    """This rank's true position. All ranks call this together."""
    store.set(f"machine/{ranks.global_rank}", json.dumps([_machine(), astuple(stated)]))
    if ranks.global_rank == 0:
        reports = []
        for rank in range(ranks.world_size):
            wait_for_key(f"machine/{rank}")
            machine, fields = json.loads(store.get(f"machine/{rank}"))
            reports.append((machine, PartialLayout(*fields)))
        for position in arrange(reports):
            store.set(f"position/{position.global_rank}", json.dumps(astuple(position)))
    wait_for_key(f"position/{ranks.global_rank}")
    return Ranks(*json.loads(store.get(f"position/{ranks.global_rank}")))


def arrange(reports: Sequence[tuple[str, PartialLayout]]) -> list[Ranks]:
    """Every rank's position, from the machine that each is on and what its launcher stated.

    Ranks on one machine that were given the same local rank count as being on different ones.
    """
    ranks_on: Counter[tuple[int, str]] = Counter()
    uses: Counter[tuple[int, str, int]] = Counter()
    nodes: dict[tuple[int, str, int], dict[int, int]] = defaultdict(dict)  # each one's ranks, and their local ranks
    for rank, (name, stated) in enumerate(reports):
        machine = (0, name) if stated.node_rank is None else (stated.node_rank, "")
        local_rank = stated.local_rank
        if local_rank is None:
            local_rank = ranks_on[machine] % (stated.local_size or len(reports))
        slot = (*machine, local_rank)
        nodes[(*machine, uses[slot])][rank] = local_rank
        ranks_on[machine] += 1
        uses[slot] += 1
    positions = {}
    for node_rank, node in enumerate(sorted(nodes, key=lambda node: node[0])):
        local_size = max(nodes[node].values()) + 1
        for rank, local_rank in nodes[node].items():
            positions[rank] = Ranks(rank, len(reports), local_rank, local_size, node_rank, len(nodes))
    return [positions[rank] for rank in range(len(reports))]


def _machine() -> str:
    """A name that processes share if they can reach each other over loopback. Host names alone are not unique."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/net")]
    return " ".join(parts)
