"""The caller's rank, for code that has no Fabric at hand."""

import threading

from fabric._launch.cluster import detect

_thread = threading.local()  # XLA may run several ranks as threads of one process


def announce(rank: int) -> None:
    """Say which rank this thread is."""
    _thread.rank = rank


def global_rank() -> int:
    """The rank that this thread has announced, or else the one that the launcher gave its process."""
    if hasattr(_thread, "rank"):
        return _thread.rank
    cluster = detect()
    return cluster.ranks.global_rank if cluster else 0
