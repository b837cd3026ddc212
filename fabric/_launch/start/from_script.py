"""`launch()` in a plain `python train.py`: this process becomes rank 0, and runs the script again for the others."""

import atexit
import contextlib
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING

from fabric._core.config.ranks import Ranks
from fabric._core.process import exit_hooks
from fabric._core.process.origin import FIRST_DIRECTORY
from fabric._launch.detect.cluster import LAUNCH, Cluster, drop_inherited_job
from fabric._launch.detect.rendezvous import reserve_port
from fabric._launch.detect.variables import number_in
from fabric._launch.start import rank_process
from fabric._launch.supervise.stop_signals import STOP_SIGNALS, ExitOnSignal
from fabric._launch.supervise.supervisor import GRACE_PERIOD, Worker, supervise
from fabric.errors import ConfigError

if TYPE_CHECKING:
    from fabric._launch.supervise.failure import Failure


def is_interactive() -> bool:
    """Whether there is no script that another process could run: a notebook, a prompt, `python -c`."""
    return not os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))


def grace_period() -> float:
    """How long ranks started from here may take to end. Under `fabric run`, that command keeps the time."""
    return math.inf if rank_process.is_supervised() else GRACE_PERIOD


def plan(local_size: int, num_nodes: int) -> tuple[list[Cluster], socket.socket | None]:
    """The ranks that this machine is to start, and the socket that holds their port."""
    drop_inherited_job()
    port = number_in(os.environ, "MASTER_PORT", 0)
    attempt = number_in(os.environ, "TORCHELASTIC_RESTART_COUNT", 0)
    if num_nodes == 1:
        port_holder = reserve_port(port)
        address, port = port_holder.getsockname()
        node = 0
        job = os.urandom(8).hex()
    elif missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
        raise ConfigError(
            f"num_nodes={num_nodes} needs to know the other machines, but {', '.join(missing)} is not set. "
            "Start each machine with `fabric run --num-nodes --node-rank --main-address`, or use srun or torchrun."
        )
    else:
        port_holder = None
        address = os.environ["MASTER_ADDR"]
        node = number_in(os.environ, "NODE_RANK")
        job = "none"
    all_ranks = [Ranks.on_node(rank, local_size, node, num_nodes) for rank in range(local_size)]
    return [Cluster(LAUNCH, ranks, address, port, attempt=attempt, job=job) for ranks in all_ranks], port_holder


def start_others(local_size: int, num_nodes: int) -> Cluster:
    """Start this machine's other ranks, watch them from a thread, and return this process's own position."""
    (own, *others), port_holder = plan(local_size, num_nodes)
    if others and is_interactive():
        raise ConfigError(
            "launch() cannot start other ranks here, because there is no script for them to run. "
            "Use strategy='ddp_notebook' with fabric.launch(function)."
        )
    workers = []
    for cluster in others:
        target, directory = _command()
        if "hydra" in sys.modules:
            from fabric._launch.start.hydra_folder import overrides_for

            target += overrides_for(cluster.ranks.global_rank)
        workers.append(rank_process.start(target, cluster, {}, directory))
    if workers:
        _BackgroundSupervisor(own.ranks.global_rank, workers, port_holder)
    return own


def _command() -> tuple[list[str], str]:
    """What this process was started with, and where. The script may have changed `sys.argv` and the directory."""
    main = sys.modules["__main__"]
    spec = main.__spec__  # None, unless it was run with -m
    path = str(main.__file__)
    name = spec.name.removesuffix(".__main__") if spec else os.path.basename(path)
    for index, word in enumerate(sys.orig_argv[1:], start=1):
        arguments = sys.orig_argv[index + 1 :]
        if spec and word in (name, f"-m{name}"):
            return ["-m", name, *arguments], FIRST_DIRECTORY
        if not spec and os.path.basename(word) == name:
            # The script's absolute path, less the relative one that was typed, is the directory where it was typed.
            is_relative = word != path and path.endswith(word)
            return [path, *arguments], path.removesuffix(word) if is_relative else FIRST_DIRECTORY
    return [path, *sys.argv[1:]], FIRST_DIRECTORY  # under a debugger or profiler


class _BackgroundSupervisor:
    """Supervises the other ranks from a thread, since the main one is training, and may be stuck inside torch.

    This process is a rank as well. `_fail` records its own error, whereupon the thread ends the other ranks. However
    the job ends, the last call is `_finish`, which reports the first failure and exits with its status. It is made:

    - by the main thread, as the script exits;
    - by this thread, if the job has failed and the main one does not notice;
    - by any thread that gives up with `exit_hooks.die`, as the watchdog does.

    Python shows the status of a `sys.exit` to no hook, so the other ranks learn of one at their next collective.
    """

    def __init__(self, rank: int, workers: list[Worker], port_holder: socket.socket | None) -> None:
        self._rank, self._workers, self._pid = rank, workers, os.getpid()
        self._port_holder = port_holder  # kept open for as long as the job runs
        self._own_failure: Failure | None = None
        self._first_failure: Failure | None = None
        self._others_ended = threading.Event()
        self._finish_lock = threading.Lock()
        self._signals = _SignalLog()
        self._earlier_hook, sys.excepthook = sys.excepthook, self._excepthook
        exit_hooks.report_to(self._give_up)
        atexit.register(self._at_exit)
        threading.Thread(target=self._watch, name="fabric supervisor", daemon=True).start()

    def _watch(self) -> None:
        self._first_failure = supervise(
            self._workers,
            self._signals.read,
            grace_period(),
            lambda: self._own_failure,
            not rank_process.is_supervised(),
        )
        self._others_ended.set()
        if self._first_failure:
            # If the others caught Ctrl-C and exited with status 0, the main thread may be saving, and gets longer.
            all_well = self._own_failure is None and all(other.poll() == 0 for other in self._workers)
            deadline = time.monotonic() + (grace_period() if all_well else 2)
            while time.monotonic() < deadline and self._signals.read().count(signal.SIGINT) < 2:
                time.sleep(0.05)
            self._finish()

    def _fail(self, error: BaseException) -> None:
        from fabric._launch.supervise.failure import Failure

        self._own_failure = self._own_failure or Failure.of_error(self._rank, error)

    def _excepthook(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        """Keep the traceback for `_finish`, since this error may be only the effect of another rank's."""
        if self._earlier_hook is not sys.__excepthook__ or os.getpid() != self._pid:
            self._earlier_hook(kind, error, trace)
        self._fail(error)

    def _give_up(self, error: BaseException) -> None:
        self._fail(error)
        self._finish()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return  # a fork of this process
        if error := getattr(sys, "last_value", None):  # the script may have put its own hook in place of ours
            self._fail(error)
        try:
            exit_hooks.finish_or_die()
            self._finish()
        except KeyboardInterrupt:  # the thread passes it on to the other ranks
            self._finish()

    def _finish(self) -> None:
        self._others_ended.wait()
        with self._finish_lock:
            failure = self._first_failure or self._own_failure
            if failure and signal.SIGINT in self._signals.read():
                failure = failure.of_signal(signal.SIGINT)
            if failure:
                exit_hooks.flush()
                rank_process.announce(failure)
                for child in multiprocessing.active_children():
                    child.terminate()
                os._exit(failure.status)


class _SignalLog:
    """The signals that this process has had, which the other ranks must get too.

    Python writes the number of each signal that has a handler to a socket, even while the main thread cannot run it.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._reader, self._writer = socket.socketpair()
        for end in (self._reader, self._writer):
            end.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            signal.set_wakeup_fd(self._writer.fileno())
            os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))
            for number in STOP_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, ExitOnSignal())

    def read(self) -> list[int]:
        """All of them so far."""
        with contextlib.suppress(BlockingIOError):
            self._received += [number for number in self._reader.recv(64) if number in (signal.SIGINT, *STOP_SIGNALS)]
        return self._received
