"""Both ends of running a script as a rank: starting the process, and what it does before the script."""

import atexit
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe

from fabric._launch import ending, signals
from fabric._launch.cluster import Cluster, thread_share
from fabric._launch.failure import Failure
from fabric._launch.supervisor import Worker

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = f"import sys; sys.path[0] = {_ROOT!r}; from fabric._launch.worker import main; main()"


def start(target: Sequence[str], cluster: Cluster, env: Mapping[str, str], cwd: str | None = None) -> Worker:
    """Start one rank on `target`: a script or `-m` and a module, then its arguments."""
    ours, theirs = Pipe()
    threads = thread_share(cluster.ranks.local_size)
    env = {**os.environ, **cluster.environment(), **env, **({"OMP_NUM_THREADS": str(threads)} if threads else {})}
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # Unbuffered, as under torchrun: a rank that is killed has still said what it printed.
    command = [sys.executable, *flags, "-u", "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *target]
    with theirs:
        process = subprocess.Popen(command, env=env, cwd=cwd, pass_fds=[theirs.fileno()], start_new_session=True)
    return Worker(cluster.ranks.global_rank, process.pid, process.poll, ours)


def attach(channel: Connection, parent: int, rank: int, payload: Callable[[BaseException], object]) -> None:
    """Tie this process to its supervisor: report failures there, and do not outlive it."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        try:
            os.write(2, f"fabric: rank {rank} ends, because the process that started it was killed\n".encode())
        finally:
            os.killpg(0, signal.SIGKILL)

    signals.reset()
    ending.report_to(lambda error: channel.send((Failure.of_error(rank, error), payload(error))))
    threading.Thread(target=follow_parent, daemon=True).start()


def main() -> None:
    """Run the target as `python` would."""
    _, descriptor, parent, *target = sys.argv
    os.set_inheritable(int(descriptor), False)
    attach(Connection(int(descriptor)), int(parent), int(os.environ["RANK"]), lambda _: None)
    atexit.register(ending.flush)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]  # whole lines
    sys.orig_argv = [sys.executable, *target]
    sys.modules["__main__"] = script = types.ModuleType("__main__")
    try:
        if target[0] == "-m":
            sys.argv, sys.path[0] = ["-m", *target[2:]], os.getcwd()
            runpy._run_module_as_main(target[1])  # type: ignore[attr-defined]
        else:
            script.__file__ = os.path.abspath(target[0])
            sys.argv, sys.path[0] = target, os.path.dirname(os.path.realpath(target[0]))
            with open(target[0], "rb") as source:
                code = compile(source.read(), script.__file__, "exec")
            exec(code, vars(script))
    except SystemExit as exit:
        if exit.code:
            ending.mark_failed()
        raise
    except BaseException as error:
        ending.report(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        sys.exit(1)
