"""Warm restarts: while the ranks train, keep a process ready from which each can be forked again.

Nearly all of a cold start is imports. The first ranks log theirs (`import_log.py`), and an idle process, the
*template*, repeats them (`template.py`). One template serves all ranks that imported with the same environment
variables, which is usually all of a machine's. A rank that no template fits starts cold.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Pipe

from fabric._core.log import logger
from fabric._launch import identity, import_log, worker
from fabric._launch.cluster import Cluster
from fabric._launch.import_log import Import, ImportLog
from fabric._launch.output import Output
from fabric._launch.supervisor import Worker
from fabric._launch.template import ForkRequest, Report

_ALWAYS_PRELOADED = ("numpy", "torch", "fabric")
_PR_SET_CHILD_SUBREAPER = 36
_TEMPLATE_TIMEOUT = 120.0
"""Seconds that a restart waits for a template that is still importing."""


class _Template:
    """A handle on a template's process. Its methods raise EOFError or OSError if the process has died."""

    def __init__(self, target: Sequence[str], variables: dict[str, str], local_rank: int, first: Import) -> None:
        self.local_rank = local_rank
        """The rank whose log it follows."""
        self.is_busy = False
        self.report = Report(frozenset(), None)
        self._variables, self._first = variables, first
        self._imports: dict[str, Import] = {}
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                worker.command("template", theirs.fileno(), target),
                env=variables,
                stdout=subprocess.DEVNULL,  # what the imports print has been seen once
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def fits(self, log: ImportLog, variables: Mapping[str, str]) -> bool:
        """Whether a rank with this log and these variables would find the modules as if it had imported them."""
        if log.first is None or log.first.changes != self._first.changes:
            return False
        if any(variables.get(name) != self._variables.get(name) for name in self.report.variables_read):
            return False
        common = self._imports.keys() & log.imports.keys()
        return all(self._imports[name].changes == log.imports[name].changes for name in common)

    def read_report(self) -> None:
        """Read its report on the imports that it was sent last, if it has made them."""
        if self._connection.poll():
            self.report, self.is_busy = self._connection.recv(), False

    def follow(self, log: ImportLog) -> None:
        """Send it the imports that are new in the log."""
        new = {name: entry for name, entry in log.imports.items() if name not in self._imports}
        if new and not self.is_busy and not self.report.problem:
            self._imports |= new
            self._connection.send(list(new.values()))
            self.is_busy = True

    def fork(self, request: ForkRequest, rank: int, log: ImportLog, streams: tuple[int, int]) -> Worker:
        """A new rank, which is a child of this process. It runs only once this process knows of it and guards it."""
        ours, theirs = Pipe()
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            self._connection.send(request)
            with theirs, socket.socket(fileno=os.dup(self._connection.fileno())) as channel:
                socket.send_fds(channel, [b"."], [theirs.fileno(), log.descriptor, *streams])
            if not self._connection.poll(_TEMPLATE_TIMEOUT):
                raise TimeoutError
            pid = self._connection.recv()
        except BaseException:
            ours.close()  # which ends the rank, if it was forked
            raise
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0)
        status = None

        def poll() -> int | None:
            nonlocal status
            if status is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
            return status

        forked = Worker(rank, pid, poll, ours)
        with contextlib.suppress(OSError):  # if it has died, `poll` says how
            os.write(ours.fileno(), b".")
        return forked

    def close(self) -> None:
        """End the process, and any that its imports have started."""
        os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


class WarmStarter:
    """Starts this machine's ranks: cold at first, and afterwards from templates."""

    def __init__(self, target: Sequence[str], env: Mapping[str, str], preload: Sequence[str], enabled: bool) -> None:
        self._target, self._env, self._enabled = target, dict(env), enabled
        self._packages = [*_ALWAYS_PRELOADED, *preload]
        self._is_ready = False
        self._templates: list[_Template] = []
        self._logs: dict[int, ImportLog] = {}
        """By local rank: the log of its last cold start."""
        self._logs_of_forks: dict[int, ImportLog] = {}
        """These stay empty, unless a forked rank has had to start over."""

    def set_identity(self, job: str) -> None:
        """Give all later ranks this identity, on which the machines have agreed."""
        self._env[identity.VARIABLE] = job

    def start(self, clusters: list[Cluster], output: Output, signals: Callable[[], list[int]]) -> list[Worker]:
        """Start the ranks. Any of the `signals` ends the wait for a template."""
        deadline = time.monotonic() + _TEMPLATE_TIMEOUT
        while any(template.is_busy for template in self._templates) and not signals():
            time.sleep(0.01)
            self.prepare(clusters)
            if time.monotonic() > deadline:
                self._turn_off(f"the imports took more than {_TEMPLATE_TIMEOUT:g} s")
        workers = []
        for cluster in clusters:
            with output.streams(cluster) as streams:
                workers.append(self._fork(cluster, streams) or self._start_cold(cluster, streams))
        return workers

    def prepare(self, clusters: list[Cluster]) -> None:
        """Move towards having a template for each of these future ranks. Call it often; it does not wait."""
        for log in (*self._logs.values(), *self._logs_of_forks.values()):
            log.read()
        if any(log.imports for log in self._logs_of_forks.values()):
            self._turn_off("the script sets other environment variables at each start, before it imports torch")
        if not self._enabled:
            return
        try:
            needed = self._update_templates(clusters)
        except (EOFError, OSError):
            self._turn_off("the process that held the imports has ended")
            return
        for problem in {template.report.problem for template in self._templates} - {None}:
            self._turn_off(str(problem))
        is_ready = self._enabled and all(template is not None and not template.is_busy for template in needed)
        if is_ready and not self._is_ready:
            logger.debug(
                "ready for a warm restart, from process(es) %s", [template.pid for template in self._templates]
            )
        elif self._is_ready and not is_ready:
            logger.debug("making more imports for a restart")
        self._is_ready = is_ready

    def close(self) -> None:
        """End the templates. Any later start is cold."""
        self._enabled = False
        while self._templates:
            self._templates.pop().close()
        for logs in (self._logs, self._logs_of_forks):
            while logs:
                logs.popitem()[1].close()

    def _update_templates(self, clusters: list[Cluster]) -> list[_Template | None]:
        """Start the templates that these ranks lack, and end those that none needs. Returns each rank's."""
        for running in self._templates:
            running.read_report()  # first, since it may show that the template does not fit all of its ranks
        needed = []
        for cluster in clusters:
            local_rank = cluster.ranks.local_rank
            log, template = self._logs[local_rank], self._template_for(cluster)
            if template is None and log.first is not None and log.has_settled():
                template = _Template(self._target, worker.environment(cluster, self._env), local_rank, log.first)
                self._templates.append(template)
            needed.append(template)
        for running in list(self._templates):
            if running in needed:
                running.follow(self._logs[running.local_rank])
            else:
                self._templates.remove(running)
                running.close()
        return needed

    def _turn_off(self, reason: str) -> None:
        logger.info("restarts will be cold, because %s", reason)
        self.close()

    def _template_for(self, cluster: Cluster) -> _Template | None:
        log = self._logs.get(cluster.ranks.local_rank)
        fitting = (template for template in self._templates if log and template.fits(log, cluster.environment()))
        return next(fitting, None)

    def _new_log(self, logs: dict[int, ImportLog], cluster: Cluster) -> ImportLog:
        if earlier := logs.get(cluster.ranks.local_rank):
            earlier.close()
        logs[cluster.ranks.local_rank] = ImportLog()
        return logs[cluster.ranks.local_rank]

    def _fork(self, cluster: Cluster, streams: tuple[int, int]) -> Worker | None:
        template = self._template_for(cluster)
        if template is None or template.is_busy:
            return None
        request = ForkRequest(worker.environment(cluster, self._env), self._packages)
        log = self._new_log(self._logs_of_forks, cluster)
        try:
            return template.fork(request, cluster.ranks.global_rank, log, streams)
        except (EOFError, OSError):
            self._turn_off("the process that held the imports has ended")
            return None

    def _start_cold(self, cluster: Cluster, streams: tuple[int, int]) -> Worker:
        if not self._enabled:
            return worker.start(self._target, cluster, self._env, streams=streams)
        log = self._new_log(self._logs, cluster).descriptor
        env = {**self._env, **import_log.request(log, self._packages)}
        return worker.start(self._target, cluster, env, pass_fds=[log], streams=streams)
