"""Warm restarts: while the ranks train, keep a process ready from which each can be forked again.

Nearly all of a cold start is imports. The first ranks report theirs (`import_report.py`), and multiprocessing's fork
server repeats them (`fork_server.py`). Wherever a forked rank could differ from a cold one, restarts stay cold.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection

from typing_extensions import override

from fabric._core.process.log import logger
from fabric._launch.detect.cluster import Cluster
from fabric._launch.restart import fork_server
from fabric._launch.restart.cold_starter import Starter
from fabric._launch.start import rank_process
from fabric._launch.start.import_report import PACKAGES, Imports
from fabric._launch.supervise.output import Output
from fabric._launch.supervise.supervisor import Worker

_CONTEXT = multiprocessing.get_context("forkserver")
_ALWAYS_PRELOADED = ("numpy", "torch", "fabric")
_IMPORT_TIMEOUT = 120.0
"""Seconds that a restart waits for a server that is still importing."""


class _Server:
    """The fork server, started with a rank's variables and imports. A thread waits for it, and tries a fork."""

    def __init__(self, target: list[str], variables: dict[str, str], imports: Imports) -> None:
        self.imports = imports
        self.pid: int | None = None
        self.problem: str | None = None
        self.has_answered = threading.Event()
        self._request = tempfile.TemporaryFile()  # noqa: SIM115
        pickle.dump((target, variables, imports), self._request)
        self._request.flush()
        _CONTEXT.set_forkserver_preload([fork_server.__name__])
        os.environ[fork_server.REQUEST] = f"/proc/{os.getpid()}/fd/{self._request.fileno()}"
        try:
            multiprocessing.forkserver.ensure_running()
        finally:
            del os.environ[fork_server.REQUEST]
        threading.Thread(target=self._probe, daemon=True).start()

    def _probe(self) -> None:
        ours, theirs = _CONTEXT.Pipe()
        with ours, self._request:
            try:
                trial = _CONTEXT.Process(target=fork_server.probe, args=(theirs,), daemon=True)
                with theirs:
                    trial.start()
                self.pid = ours.recv()
                self.problem = ours.recv()
                trial.join()
            except (EOFError, OSError):
                self.problem = "an import computes with several threads" if self.pid else "the fork server has ended"
        if self.problem is None:
            logger.debug("ready for a warm restart, from process %s", self.pid)
        self.has_answered.set()

    def has_ended(self, wait: bool = False) -> bool:
        """Whether a server that has answered has died since. multiprocessing collects its status."""
        flags = os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG)
        return self.pid is not None and os.waitid(os.P_PID, self.pid, flags) is not None

    def end(self) -> None:
        """Free its memory. Only for a server with no running forks, whose exit status would be lost."""
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
            self.has_ended(wait=True)


class WarmStarter(Starter):
    """Starts ranks cold at first, and afterwards from the fork server, which ends with this process."""

    def __init__(self, target: Sequence[str], env: Mapping[str, str], output: Output, preload: Sequence[str]) -> None:
        super().__init__(target, {**env, PACKAGES: ",".join([*_ALWAYS_PRELOADED, *preload])}, output)
        self._server: _Server | None = None
        self._has_forked = False
        self._is_off = False

    @override
    def prepare(self, clusters: list[Cluster], workers: list[Worker]) -> None:
        reports = [rank.payload for rank in workers if isinstance(rank.payload, Imports)]
        server = self._server
        if self._is_off or (server and not self._is_usable(server)):
            return
        if self._has_forked:
            if reports:  # only a rank that has started over cold sends one
                self._turn_off("the script sets other environment variables at each start, before it launches")
        elif len(reports) == len(workers) and (server is None or server.imports != reports[0]):
            if any(report.changes != reports[0].changes for report in reports):
                self._turn_off("the ranks set different environment variables before they launch")
                return
            if server:
                logger.debug("making more imports for a restart")
                server.end()
            self._server = _Server(self._target, rank_process.environment(clusters[0], self._env), reports[0])

    @override
    def start(self, clusters: list[Cluster], signals: Callable[[], list[int]]) -> list[Worker]:
        deadline = time.monotonic() + _IMPORT_TIMEOUT
        while self._server and not self._server.has_answered.wait(0.05) and not signals():
            if time.monotonic() > deadline:
                self._turn_off(f"the imports took more than {_IMPORT_TIMEOUT:g} s")
        return super().start(clusters, signals)

    @override
    def _start_rank(self, cluster: Cluster, streams: tuple[int, int]) -> Worker:
        server = self._server
        if server is None or not self._is_usable(server):
            return super()._start_rank(cluster, streams)
        self._has_forked = True
        ours, theirs = _CONTEXT.Pipe()
        # multiprocessing sends a descriptor to the fork if it is in a Connection.
        with theirs, Connection(os.dup(streams[0])) as stdout, Connection(os.dup(streams[1])) as stderr:
            arguments = (
                theirs,
                self._target,
                rank_process.environment(cluster, self._env),
                server.imports,
                [stdout, stderr],
            )
            process = _CONTEXT.Process(target=fork_server.run_rank, args=arguments, name="MainProcess")
            with contextlib.suppress(EOFError, OSError):
                process.start()
        if process.pid is None:
            ours.close()
            self._turn_off("the fork server has ended")
            return super()._start_rank(cluster, streams)
        return Worker(cluster.ranks.global_rank, process.pid, lambda: process.exitcode, ours)

    def _is_usable(self, server: _Server) -> bool:
        """Whether the server is ready for forks. One that never will be turns warm restarts off."""
        if not server.has_answered.is_set():
            return False
        if problem := server.problem or (server.has_ended() and "the fork server has ended"):
            self._turn_off(problem)
        return not problem

    def _turn_off(self, reason: str) -> None:
        logger.info("restarts will be cold, because %s", reason)
        if self._server and not self._has_forked:
            self._server.end()
        self._server, self._is_off = None, True
        self._env = {name: value for name, value in self._env.items() if name != PACKAGES}
