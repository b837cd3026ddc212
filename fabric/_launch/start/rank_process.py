"""Starting a process that runs a script as a rank, and a rank's channel to the process that started it."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING

from fabric._core.process.origin import PACKAGE_FOLDER
from fabric._launch.detect.cluster import Cluster
from fabric._launch.detect.cores import thread_share
from fabric._launch.supervise.supervisor import Worker

if TYPE_CHECKING:
    from fabric._launch.supervise.failure import Failure

_ROOT = os.path.dirname(PACKAGE_FOLDER)
# Only fabric is taken from its folder. That may be site-packages, which must not come before Python's own modules.
_BOOT = f"""
import sys
if sys.path[0] == "":
    del sys.path[0]
from importlib import import_module, machinery, util
spec = machinery.PathFinder.find_spec("fabric", [{_ROOT!r}])
sys.modules["fabric"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["fabric"])
sys.path.append({_ROOT!r})
main = import_module("fabric._launch.start.rank_main").main
sys.path.pop()
main()
""".strip()
_supervisor: Connection | None = None
_send_lock = threading.Lock()
at_launch: list[Callable[[], None]] = []
"""What the code that has started this rank wants done whenever the script launches a Fabric."""


def start(
    target: Sequence[str],
    cluster: Cluster,
    env: Mapping[str, str],
    cwd: str | None = None,
    streams: tuple[int, int] = (1, 2),
) -> Worker:
    """Start one rank on `target`: a script or `-m` and a module, then its arguments.

    `streams` are the descriptors for its stdout and stderr.
    """
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            command(theirs.fileno(), target),
            env=environment(cluster, env),
            cwd=cwd,
            stdout=streams[0],
            stderr=streams[1],
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Worker(cluster.ranks.global_rank, process.pid, process.poll, ours)


def environment(cluster: Cluster, env: Mapping[str, str]) -> dict[str, str]:
    """All the variables with which a rank starts."""
    variables = {**os.environ, **cluster.environment(), **env}
    if threads := thread_share(cluster.ranks.local_size):
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables


def command(descriptor: int, target: Sequence[str]) -> list[str]:
    """The command line of a rank, whose channel has that descriptor. It runs `rank_main.py`."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # Unbuffered, as under torchrun: a rank that is killed loses no line that it has finished.
    return [sys.executable, *flags, "-u", "-c", _BOOT, str(descriptor), *target]


def set_supervisor(channel: Connection) -> None:
    """In a new rank: keep its channel, and drop what a fork has inherited."""
    global _supervisor, _send_lock
    _supervisor, _send_lock = channel, threading.Lock()
    at_launch.clear()


def is_supervised() -> bool:
    """Whether this process was started as a rank by fabric."""
    return _supervisor is not None


def send(failure: "Failure | None", payload: object = None) -> None:
    """Send this rank's supervisor a failure or a message. Any thread may."""
    assert _supervisor is not None
    with _send_lock:
        _supervisor.send((failure, payload))


def announce(failure: "Failure") -> None:
    """Print why the ranks that this process started have ended, or leave that to its own supervisor."""
    if is_supervised():
        send(failure)
    else:
        failure.show()


def end_of_imports() -> None:
    """Called when the script launches a Fabric."""
    for task in at_launch:
        task()
