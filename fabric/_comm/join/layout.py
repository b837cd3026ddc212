"""Finding out which ranks share a machine, before a job whose launcher has not said so is joined."""

from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist

from fabric._comm.join import group
from fabric._core.config.ranks import Ranks
from fabric._launch.detect import machine_layout, rendezvous
from fabric._launch.detect.cluster import Cluster

_found: dict[tuple[int, int], Ranks] = {}  # by global rank and world size


def with_true_layout(cluster: Cluster, timeout: timedelta) -> Cluster:
    """The cluster, once its ranks have told each other which machines they are on. All make the first call together."""
    key = (cluster.ranks.global_rank, cluster.ranks.world_size)
    is_adopted = dist.is_initialized() and dist.get_world_size() == cluster.ranks.world_size
    if cluster.partial_layout is None or (cluster.address is None and not is_adopted):
        return cluster  # the ranks cannot meet here, which `group.join` reports. Horovod does not need them to
    if key not in _found:
        store = group.scripts_store(cluster, timeout) if is_adopted else group.launchers_store(cluster, timeout)

        def wait_for_key(name: str) -> None:
            what, limit = "the ranks to say which machines they are on", rendezvous.join_timeout()
            rendezvous.wait_for(lambda: store.check([name]), lambda: what, "See their output.", limit)

        _found[key] = machine_layout.find(store, cluster.ranks, cluster.partial_layout, wait_for_key)
    return replace(cluster, ranks=_found[key], partial_layout=None)
