"""The one answer to "which rank am I", for code that has no Fabric at hand.

A rank is usually a process. On some TPUs, XLA runs several ranks as threads of one process, so a thread's own answer
comes first. Any other thread gets the answer of its process, which is that of the main thread. A process that a rank
starts, such as a loader worker, gets that rank's answer, until it constructs a Fabric of its own.
"""

import multiprocessing
import threading

from fabric._core.config.ranks import Ranks
from fabric._launch.detect.cluster import detect

_thread = threading.local()
_process_ranks: Ranks | None = None


def ranks() -> Ranks:
    """The caller's position in its job. Before the job has started, this is what the launcher's variables say."""
    if known := recorded_ranks():
        return known
    cluster = detect(inherited=True)
    return cluster.ranks if cluster else Ranks()


def recorded_ranks() -> Ranks | None:
    """What `set_ranks` has recorded for this thread or its process, if anything."""
    return getattr(_thread, "ranks", _process_ranks)


def set_ranks(ranks: Ranks) -> None:
    """Record the position of the calling thread. The main thread, or else the first caller, speaks for the process."""
    global _process_ranks
    _thread.ranks = ranks
    if _process_ranks is None or threading.current_thread() is threading.main_thread():
        _process_ranks = ranks


def reset() -> None:
    """Forget what a new rank has inherited from the process that forked it."""
    global _process_ranks
    _process_ranks = None
    vars(_thread).clear()


def is_replica_thread() -> bool:
    """Whether this thread is a rank of its own, beside the rank that runs on the main thread."""
    return recorded_ranks() != _process_ranks


def works_for_its_rank() -> bool:
    """Whether this process, which a rank has started, is an extension of that rank and not a program of its own.

    A Fabric that is constructed there knows its rank. That holds in a loader worker, and in any process that
    multiprocessing has spawned for as long as it is importing the rank's script again.
    """
    from torch.utils.data import get_worker_info  # `fabric run` imports this module, and must start without torch

    return get_worker_info() is not None or getattr(multiprocessing.current_process(), "_inheriting", False)
