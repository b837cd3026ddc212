"""Why a job ended: one record that travels from the failing rank to whoever prints it.

Only a job that fails or is stopped loads this.
"""

import contextlib
import re
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field, replace

from fabric._core.process.callsite import is_users, show_site
from fabric._core.tensors.shard_errors import advice_for
from fabric.errors import ConfigError, FabricError, RankFailedError

_PEER_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv|Read error")


def is_peer_loss(error: BaseException) -> bool:
    """Whether an error only says that another rank has gone."""
    return isinstance(error, RankFailedError) or (
        isinstance(error, RuntimeError) and bool(_PEER_LOST.search(str(error)))
    )


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip(": ")


def _site(error: BaseException) -> str:
    """Such as " at train.py:42": the innermost line of the user's own code, if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f" at {show_site(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""


@dataclass(frozen=True)
class Failure:
    """What happened to a rank."""

    summary: str
    details: str = ""
    """The traceback, if there is one."""
    status: int = 1
    """The exit status for the job."""
    is_secondary: bool = False
    """Whether it is only the effect of another rank's failure."""
    no_restart: bool = False
    """Whether a restart would not help."""
    when: float = field(default_factory=time.monotonic)

    @classmethod
    def of_error(cls, rank: int, error: BaseException) -> "Failure":
        """For a rank that raised. fabric's own errors explain themselves, so they get a line but no traceback."""
        if isinstance(error, SystemExit):
            return cls._of_system_exit(rank, error)
        headline, site = _headline(error), _site(error)
        if isinstance(error, FabricError) and error.__cause__ is None:
            summary = f"rank {rank} failed{site}\n{headline}"
            details = ""
        else:
            summary = f"rank {rank} failed{site} with {headline.splitlines()[0]}"
            details = "".join(traceback.format_exception(error))
            if advice := advice_for(error):
                summary += f"\n{advice}"
        return cls(summary, details, is_secondary=is_peer_loss(error), no_restart=isinstance(error, ConfigError))

    @classmethod
    def _of_system_exit(cls, rank: int, error: SystemExit) -> "Failure":
        """Hydra, like many scripts, catches an exception, prints it and exits. That exception is then the cause."""
        if not isinstance(error.code, int):
            return cls(f"rank {rank} exited: {error.code}")
        failure, caught = cls.of_exit(rank, error.code % 256 or 1), error.__context__
        if not isinstance(caught, Exception):
            return failure
        summary = f"{failure.summary}, after an error{_site(caught)}: {_headline(caught).splitlines()[0]}"
        return replace(cls.of_error(rank, caught), summary=summary, details="", status=failure.status)

    @classmethod
    def of_exit(cls, rank: int, code: int) -> "Failure":
        """For a rank that exited without reporting an error. A negative `code` is the signal that killed it."""
        if code > 0:
            return cls(f"rank {rank} exited with status {code}", status=code)
        hint = " (often the system's answer to running out of memory)" if -code == signal.SIGKILL else ""
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        return cls(f"rank {rank} was killed by {name}{hint}", status=128 - code)

    @classmethod
    def of_signal(cls, number: int) -> "Failure":
        """For a job that was told to end."""
        return cls(f"the job was stopped by {signal.Signals(number).name}", status=128 + number, no_restart=True)

    @property
    def text(self) -> str:
        """The full report, with the cause last."""
        return f"{self.details}fabric: {self.summary}"

    def show(self) -> None:
        """Print it on stderr. Like a traceback it is not logged, so no log setting can hide it."""
        with contextlib.suppress(OSError):  # a console that has closed must not prevent a restart
            print(f"\n{self.text}", file=sys.stderr, flush=True)


def first_cause(failures: list[Failure], received: list[int], stuck: list[int], done: list[int]) -> Failure | None:
    """The failure to report, given the signals `received`, the ranks that were killed, and those that ended well."""
    first = min(failures, key=lambda failure: (failure.is_secondary, failure.when), default=None)
    if not received:
        if first and first.is_secondary and done:
            return replace(first, summary=f"{first.summary}\nRank(s) {done} ended without an error.")
        return first
    stopped = Failure.of_signal(received[0])
    if first is None and stuck:
        summary = f"{stopped.summary}, and rank(s) {stuck} had to be killed (see --grace-period)"
        return Failure(summary, status=stopped.status, no_restart=True)
    if received[0] == signal.SIGINT:
        return stopped
    if first is None:
        return None  # the ranks took the signal as a request to stop, and ended well
    died_of_signal = first.status > 128
    return stopped if first.is_secondary or died_of_signal else first
