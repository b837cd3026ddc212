"""The calls that all ranks must make together, as one rank remembers them. The monitor's thread reads all of this."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from fabric._core.process.callsite import call_site
from fabric.errors import FabricError

FINISHED = "finished"
"""The name of the last call of every rank, which it makes as it exits."""
RETURN = "return from launch()"
"""The name of the call in which the ranks gather the shards of what their launched function has returned."""
BATCH_NORM = "batch norm"
"""The name of the call in which a batch-norm layer gathers the ranks' statistics."""
AFTER_THE_USERS_CODE = (FINISHED, RETURN)

_RECENT_CALLS = 64


class Call(NamedTuple):
    """One call that all ranks must make."""

    number: int
    name: str
    site: tuple[str, int]
    """The file and line of the user's code."""
    timeout: float
    thread: str = ""
    """The label of the thread that makes it. Empty for the thread that has joined the job."""


class CallLog:
    """The calls that this rank has made in one group of ranks."""

    def __init__(self, timeout: float) -> None:
        self.current = Call(0, "start", ("", 0), timeout)
        """The call under way, or else the latest one."""
        self.recent = deque([self.current], maxlen=_RECENT_CALLS)
        self.began_at = time.monotonic()
        self.is_in_call = False
        self.may_take_any_time = False
        """True in a save or load that all ranks have begun. Its waits last for as long as some rank is working."""
        self.abandoned: tuple[type[FabricError], str] | None = None
        """The type and the text of the error that all later calls raise."""
        self._rounds = 0
        self._is_continued = False

    def begin(self, name: str, timeout: float, thread: str = "", is_continued: bool = False) -> None:
        """Number a new call. If the latest one `is_continued` and has this name, that one goes on instead."""
        if not (self._is_continued and name == self.current.name):
            if name in AFTER_THE_USERS_CODE:  # a rank may go on for as long as it likes after the others have finished
                self.current = Call(self.current.number + 1, name, ("", 0), math.inf, thread)
            else:
                self.current = Call(self.current.number + 1, name, call_site(), timeout, thread)
            self.recent.append(self.current)
            self._rounds = 0
        self.began_at, self.is_in_call, self._is_continued = time.monotonic(), True, is_continued

    def end(self) -> None:
        """End the call under way."""
        self.is_in_call = self.may_take_any_time = False

    def next_round(self) -> int:
        """Count an exchange within the call under way. A rank that has left that call early has another count."""
        if not self.is_in_call:
            return 0
        self._rounds += 1
        return self._rounds


class PendingChecks:
    """The checks that run beside collectives on a device, oldest first.

    A check is a function of `wait`. It returns whether it has passed yet, and raises if it has failed.
    """

    def __init__(self) -> None:
        self.queue: deque[Callable[[bool], bool]] = deque()
        self._lock = threading.RLock()

    def finish(self, wait: bool = True) -> None:
        """Finish all checks or, without `wait`, those whose answers have arrived."""
        if not self.queue or not self._lock.acquire(blocking=wait):
            return
        try:
            # A failed check stays in the queue, so that no checkpoint is committed after it, whichever thread saw it.
            while self.queue and self.queue[0](wait):
                self.queue.popleft()
        finally:
            self._lock.release()


@dataclass
class RankState:
    """What the watchdogs of one rank's groups share."""

    logs: dict[str, CallLog] = field(default_factory=dict)
    """By the name of the group. That of the whole job is empty."""
    pending_checks: PendingChecks = field(default_factory=PendingChecks)
    eager: bool = True
    """False if a collective returns before it has run, as on a GPU."""
    caller: threading.Thread = field(default_factory=threading.current_thread)
    """The thread that has made the latest call."""
    background_call: Call | None = None
    """The call that a background thread is finishing."""
    waited_at: float = -math.inf
    """When a call was last waiting for other ranks in fabric's own code, by `time.monotonic`."""
    background_waited_at: float = -math.inf

    def call_numbers(self) -> dict[str, int]:
        """The number of this rank's latest call in each of its groups."""
        return {name: log.current.number for name, log in self.logs.copy().items()}
