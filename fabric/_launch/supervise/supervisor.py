"""Watching the ranks of one machine, however they were started, and ending them together.

When one rank fails, the others soon fail too, because it has gone. The supervisor reports only the first failure. It
gives the other ranks a second to flush their logs, then sends SIGTERM, then SIGKILL. No rank outlives its supervisor:
each has a guard, a tiny shell process that kills the rank's process group as soon as the supervisor's pipe closes.
"""

import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from fabric._core.process.log import logger

if TYPE_CHECKING:
    from fabric._launch.supervise.failure import Failure

GRACE_PERIOD = 120.0
# In seconds from the first failure.
_TERMINATE_AFTER = 1.0
_KILL_AFTER = 5.0

# A thread in the rank could not do the guard's work, since a rank that is stuck may hold Python's global lock.
_GUARD = """trap '' HUP INT TERM USR1 PIPE; read _
kill -s KILL -- "-$1" "$1" 2>/dev/null
echo "fabric: rank $2 ends, because the process that started it was killed" >&2"""


@dataclass
class Worker:
    """A rank's process, which leads a process group so that its children end with it."""

    rank: int
    pid: int
    poll: Callable[[], int | None]
    """Gives the exit status, or None while the process runs."""
    channel: Connection
    """The process sends a pair here: its failure and pickled exception, or None and a message, such as its result."""
    failure: "Failure | None" = None
    payload: Any = None

    def __post_init__(self) -> None:
        command = ["/bin/sh", "-c", _GUARD, "fabric-guard", str(self.pid), str(self.rank)]
        self._guard = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        assert self._guard.stdin is not None
        self._guard_pipe = self._guard.stdin
        os.register_at_fork(after_in_child=self._guard_pipe.close)
        logger.debug("rank %d is process %d", self.rank, self.pid)

    def update(self) -> bool:
        """Read what the process has sent, and return whether it is still running."""
        code = self.poll()
        try:
            while not self.channel.closed and self.channel.poll():
                message = self.channel.recv()
                if self.failure is None:
                    self.failure, self.payload = message
        except (EOFError, OSError):
            self.channel.close()
        if code and self.failure is None:
            from fabric._launch.supervise.failure import Failure

            self.failure = Failure.of_exit(self.rank, code)
        if code is not None:
            self.kill()
        return code is None

    def send(self, number: int) -> None:
        """Send a signal to the process, but not to its children."""
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """End the process and whatever it started, and wait until it is gone."""
        if self._guard_pipe.closed:
            return
        self.send(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        while self.poll() is None:
            time.sleep(0.005)
        self._guard.kill()
        self._guard.wait()
        self._guard_pipe.close()
        self.channel.close()


def supervise(
    workers: list[Worker],
    signals: Callable[[], list[int]],
    grace_period: float = GRACE_PERIOD,
    other_failure: Callable[[], "Failure | None"] = lambda: None,
    answer_ctrl_c: bool = True,
) -> "Failure | None":
    """Return once every worker has gone, with the job's first failure if there was one.

    Args:
        workers: The running ranks.
        signals: Gives all the signals that this process has had. Each is passed on.
        grace_period: How long ranks may take to end after a signal.
        other_failure: Gives a failure of a rank that is not among `workers`.
        answer_ctrl_c: Whether to say, after Ctrl-C, that the job is stopping.
    """
    signals_passed_on = 0
    kill_at = math.inf
    failed_at = None
    sent_sigterm = False
    try:
        while True:
            running = [worker for worker in workers if worker.update()]
            received, now = signals(), time.monotonic()
            failures = [failure for failure in (other_failure(), *(worker.failure for worker in workers)) if failure]
            if not running or now > kill_at or received.count(signal.SIGINT) > 1:
                break
            for number in received[signals_passed_on:]:
                signals_passed_on += 1
                kill_at = min(kill_at, now + grace_period)
                if number == signal.SIGINT and answer_ctrl_c:
                    logger.warning("stopping; press Ctrl-C again to force it")
                for worker in running:
                    worker.send(number)
            if failures and failed_at is None:
                failed_at = now
                kill_at = min(kill_at, now + _KILL_AFTER)
            if failed_at is not None and now > failed_at + _TERMINATE_AFTER and not (received or sent_sigterm):
                sent_sigterm = True
                for worker in running:
                    if worker.failure is None:
                        worker.send(signal.SIGTERM)
            channels = [worker.channel for worker in running if not worker.channel.closed]
            # A closed channel means that its process is about to end, so look again soon.
            wait(channels, timeout=0.05 if len(channels) == len(running) else 0.005)
    finally:
        for worker in workers:
            worker.kill()
    if not (failures or received):
        return None
    from fabric._launch.supervise.failure import first_cause

    if failed_at is not None:  # later failures were caused by the supervisor's own signals
        failures = [failure for failure in failures if failure.when <= failed_at + _TERMINATE_AFTER]
    done = [worker.rank for worker in workers if worker.poll() == 0]
    return first_cause(failures, received, [worker.rank for worker in running], done)
