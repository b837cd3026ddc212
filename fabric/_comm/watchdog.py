"""Following the calls that all ranks must make together, and ending a wait that cannot succeed.

Each rank numbers these calls, and in a healthy job that is all it does. Whatever waits for other ranks calls
`check_wait` several times a second. That raises once the call's time is up, with the ranks that are missing, or once
the rank's `Monitor` has found the ranks to be in different calls.

A rank that leaves a wait by any exception no longer knows what the others have received from it. So it *abandons* the
job: its later calls raise. The same goes for a rank on which two threads make calls at once.
"""

import contextlib
import math
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed import PrefixStore, Store
from typing_extensions import override

from fabric._comm import reports
from fabric._comm.calls import AFTER_THE_USERS_CODE, Call, PendingChecks
from fabric._comm.monitor import LONG_WAIT, Monitor
from fabric._comm.news import Missing
from fabric._comm.stacks import stack_of
from fabric._comm.stopping import StopAgreement
from fabric._comm.threads import ThreadLabels
from fabric._core import exit_hooks, interrupts, torch_private
from fabric._core.callsite import call_site, show_site
from fabric._launch.failure import is_peer_loss
from fabric.errors import FabricError, OutOfStepError, RankFailedError, UsageError

_RECENT_CALLS = 64
_TORCH_TIMED_OUT = re.compile(r"Timed out waiting \d+ ?ms")


class Abandoned(NamedTuple):
    """The error that a rank's calls raise once it has abandoned the job."""

    kind: type[FabricError]
    reason: str


class CollectiveWatchdog:
    """Use as `with watchdog.call("save"):`. A call made inside another one counts as part of the outer one.

    Args:
        store: A connection to the job's store. Without one, the watchdog only remembers the current call.
        rank: This rank's index among the ranks that are watched.
        size: How many they are.
        timeout: Seconds that a call may wait, unless it has a limit of its own.
        eager: False if a collective returns before it has run, as on a GPU.
        serves_store: Whether the store lives in this process, and so ends with it.
        parent: For a subgroup, the watchdog of the whole job. Only that one is given a store, and has a monitor.
        global_ranks: For a subgroup, the index in the whole job of each of its ranks.
        group_name: For a subgroup, a name that all its ranks know it by.
    """

    def __init__(
        self,
        store: Store | None = None,
        rank: int = 0,
        size: int = 1,
        timeout: float = math.inf,
        eager: bool = True,
        *,
        serves_store: bool = False,
        parent: "CollectiveWatchdog | None" = None,
        global_ranks: Sequence[int] | None = None,
        group_name: str = "",
    ) -> None:
        self._store = store
        self._rank = rank
        self._timeout = timeout
        self._serves_store = serves_store
        self.eager = eager
        self.global_ranks = global_ranks or range(size)
        self.pending_checks: PendingChecks = parent.pending_checks if parent else PendingChecks()

        self.current = Call(0, "start", ("", 0), timeout)
        """The call under way, or else the latest one."""
        self.recent = deque([self.current], maxlen=_RECENT_CALLS)
        self.background_call: Call | None = None
        """The call that a background thread is finishing."""
        self.abandoned: Abandoned | None = None
        self._depth = 0
        self._began_at = time.monotonic()
        self._rounds = 0
        self._has_timed_out = False
        self._backward_continues = False
        """Whether the latest call was begun by `part_of_backward`, and so goes on if the next one is "backward"."""

        # Which thread is in a call. In one process nothing is paired, so any number may be.
        self._is_distributed = len(self.global_ranks) > 1
        self._turn = threading.Lock()
        self._home = self._caller = threading.current_thread()
        self._owner: int | None = None
        self._labels = ThreadLabels()
        self._holds_interrupts = False

        self._root: CollectiveWatchdog = parent._root if parent else self
        self._group_name = group_name
        self._groups: dict[str, CollectiveWatchdog] = parent._groups if parent else {}
        self._groups[group_name] = self
        self._stop_agreement: StopAgreement | None = None
        self._monitor: Monitor | None = parent._monitor if parent else None
        if store is not None:
            self._monitor = Monitor(self, store, rank, timeout)
            self._monitor.thread.start()

    def part_of_store(self, prefix: str) -> Store | None:
        """A part of the job's store, if it has one, for notes that need no call. Never block on it."""
        store = self._root._store
        return None if store is None else PrefixStore(f"{prefix} {self._group_name}", store)

    def agree_on_interrupts(self) -> None:
        """From now on, raise Ctrl-C at the same place on all ranks. Only the main thread gets signals."""
        if self._store is not None and threading.current_thread() is threading.main_thread():
            self._stop_agreement = StopAgreement(PrefixStore("interrupts", self._store), len(self.global_ranks))

    # Calls

    def call(self, name: str, timeout: float | None = None) -> "CollectiveWatchdog":
        """Begin a call at once. `__exit__` ends it, and until then a first Ctrl-C is held."""
        if not self._is_distributed:
            self._begin(name, timeout, "")
            return self
        if self.abandoned is not None:
            self.raise_if_abandoned()
        thread = threading.get_ident()
        if self._depth and self._owner in (thread, None):
            self._depth += 1
            return self
        is_held = interrupts.begin_hold()
        if self._turn.acquire(blocking=False):
            self._holds_interrupts = is_held
            self._begin(name, timeout, self._take_turn(thread))
            return self
        if is_held:
            interrupts.end_hold()
        if not torch_private.is_inside_backward():
            self._abandon(UsageError, reports.calls_overlap(self._global_rank, name, self.current.name))
            self.raise_if_abandoned()
        self._depth += 1  # autograd's thread is making a call inside that of the thread that has called backward
        return self

    def part_of_backward(self, timeout: float) -> "CollectiveWatchdog":
        """Begin a call for a collective that autograd runs.

        A pass begins its own call at a parameter's first gradient, which may come before this collective on one rank
        and after it on another. So that they agree on the numbers, this call and the next "backward" have the same one.
        """
        self.call("backward", timeout)
        if self._depth == 1:
            self._backward_continues = True
        return self

    def _take_turn(self, thread: int) -> str:
        """Note which thread is making a call, and return its label."""
        if thread != self._home.ident and torch_private.is_inside_backward():
            self._owner = None  # autograd's thread for a device, which acts for the one that has called backward
            return self.current.thread
        self._owner = thread
        self._root._caller = caller = threading.current_thread()
        return "" if caller is self._home else self._labels.of_this_thread()

    def _begin(self, name: str, timeout: float | None, thread: str) -> None:
        if not self._depth and self._backward_continues and name == "backward":
            self._began_at, self._backward_continues = time.monotonic(), False
        elif not self._depth:
            self._backward_continues = False
            site = ("", 0)
            if name in AFTER_THE_USERS_CODE:
                timeout = math.inf  # a rank may go on for as long as it likes after the others have finished
            else:
                site = call_site()
            self.current = Call(self.current.number + 1, name, site, timeout or self._timeout, thread)
            self.recent.append(self.current)
            self._began_at, self._rounds = time.monotonic(), 0
            if self._stop_agreement is not None:
                self._stop_agreement.note_call(self.current.number)
        self._depth += 1

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._depth > 1 or not self._is_distributed:
            self._depth -= 1
            return
        try:
            if error is not None:
                self._explain(error)
            elif self.abandoned is not None:  # by another thread, whose call may have been paired with this one
                self.raise_if_abandoned()
        finally:
            is_held, self._depth = self._holds_interrupts, 0
            self._turn.release()
            if is_held:
                interrupts.end_hold(has_failed=error is not None)

    def lift_timeout(self) -> None:
        """Let the rest of the call under way take any time, for as long as some rank is working on it."""
        call = self.current
        self.current = Call(call.number, call.name, call.site, math.inf, call.thread)

    def next_round(self) -> int:
        """Count an exchange within the call under way. A rank that has left that call early has another count."""
        if not self._depth:
            return 0
        self._rounds += 1
        return self._rounds

    @property
    def _global_rank(self) -> int:
        return self.global_ranks[self._rank]

    def _explain(self, error: BaseException) -> None:
        """Act on an error that ends a call. One of torch's about other ranks is replaced by one that names them."""
        if not isinstance(error, Exception):
            self.abandon(error)
        if isinstance(error, RuntimeError) and not isinstance(error, FabricError):
            # The first rank whose time is up closes its connections, and so ends the others' waits a little early.
            is_late = time.monotonic() - self._began_at > 0.9 * self.current.timeout
            if _TORCH_TIMED_OUT.search(str(error)) or (is_late and is_peer_loss(error)):
                timed_out = self._timed_out(self.current)
                self.abandon(timed_out)
                raise timed_out from None
        if not self._has_timed_out:
            self._explain_peer_loss(error)

    # Abandoning

    def abandon(self, error: BaseException) -> None:
        """Note that `error` has ended a wait half-way, so that this rank's later calls could get wrong data."""
        call = self.current
        self._abandon(OutOfStepError, reports.abandoned(self._global_rank, call.name, show_site(*call.site), error))

    def _abandon(self, kind: type[FabricError], reason: str) -> None:
        if self.abandoned is None:
            self.abandoned = Abandoned(kind, reason)

    def raise_if_abandoned(self) -> None:
        """Raise if this rank can no longer tell which of the others' messages belong to which of its calls."""
        if self.abandoned is not None:
            raise self.abandoned.kind(self.abandoned.reason)

    # Waiting

    def check_wait(self, since: float, call: Call | None = None) -> None:
        """Raise if a wait that began at `since`, by `time.monotonic`, cannot end or has lasted too long."""
        call, monitor = call or self.current, self._monitor
        waited = time.monotonic() - since
        if monitor is None:
            self.raise_if_abandoned()
        elif threading.current_thread() is not monitor.thread:  # which only polls the pending checks
            monitor.raise_error()
            self.raise_if_abandoned()
            monitor.note_waiting()
            if self is self._root and monitor.news.abandoned and waited > LONG_WAIT:
                raise RankFailedError(monitor.news.abandoned)
            if self.has_lifted_timeout and monitor.has_no_heartbeat(since, self.recent[-1].timeout):
                raise self._timed_out(self.recent[-1])
        if waited > call.timeout:
            raise self._timed_out(call)

    def check_background_wait(self, since: float) -> None:
        """The same for the thread of `background_call`, which waits for as long as the job shows signs of life."""
        call, monitor = self.background_call, self._monitor
        if call is None or monitor is None:
            return
        monitor.note_background_waiting()
        # While the loop goes on, no heartbeats are sent. Its own calls would time out if a rank had gone.
        if monitor.has_no_heartbeat(max(since, self._began_at), call.timeout):
            raise self._timed_out(call)

    def _timed_out(self, call: Call) -> RankFailedError:
        self._has_timed_out = True
        timeout = self._timeout if call.timeout == math.inf else call.timeout  # torch's waits keep their limit
        missing = None
        if self._monitor is not None:
            missing = self._monitor.find_missing(self._group_name, call, self.global_ranks, timeout)
        if missing is not None and (self.has_lifted_timeout or call is self.background_call):  # so all have begun it
            missing = Missing(missing.stacks, have_arrived=True)
        return reports.timed_out(self._global_rank, timeout, call.name, show_site(*call.site), missing)

    def _explain_peer_loss(self, error: BaseException) -> None:
        """If the error only says that a rank has gone, and that rank finished early, raise the out-of-step error."""
        if self._monitor is not None and self is self._root and is_peer_loss(error):
            self._monitor.raise_if_out_of_step()

    # What the monitor reads

    @property
    def is_in_call(self) -> bool:
        """Whether a call is under way."""
        return self._depth > 0

    @property
    def has_lifted_timeout(self) -> bool:
        """Whether a call is under way that began with a time limit, and has none any more."""
        return self.is_in_call and self.current.timeout > self.recent[-1].timeout

    def call_numbers(self) -> dict[str, int]:
        """The number of this rank's latest call in each of its groups."""
        return {name: watchdog.current.number for name, watchdog in self._groups.copy().items()}

    def stack(self) -> list[str]:
        """Where the thread that makes the calls is."""
        return stack_of(self._caller if self._caller.is_alive() else self._home)

    # The end of the job

    def stop(self) -> None:
        """End the threads. One that returned from torch while Python is exiting would abort the process."""
        if self._stop_agreement is not None:
            self._stop_agreement.close()
        if self._monitor is not None:
            self._monitor.stop()

    def close(self) -> None:
        """Finish the pending checks, and say that this rank has finished. Raises if the ranks are out of step."""
        try:
            if not exit_hooks.has_failed():
                self.pending_checks.finish()
        except RuntimeError as error:
            self._explain_peer_loss(error)
            raise
        finally:
            self.stop()
        if self._monitor is not None:
            with contextlib.closing(self._monitor):
                self._announce_end(self._monitor)

    def _announce_end(self, monitor: Monitor) -> None:
        if exit_hooks.has_failed():
            return
        if self.abandoned is not None:  # its calls no longer line up with the others'
            monitor.announce_abandoned()
            return
        self._depth = 0  # a daemon thread may be in a call
        self._begin(reports.FINISHED, None, "")
        monitor.announce_finished(self._serves_store)


class BackgroundWatchdog(CollectiveWatchdog):
    """The watchdog of a background thread's channel. It leaves the time limit to `job`, that of the whole job."""

    def __init__(self, job: CollectiveWatchdog) -> None:
        super().__init__(global_ranks=job.global_ranks)
        self._job = job

    @override
    def check_wait(self, since: float, call: Call | None = None) -> None:
        self.raise_if_abandoned()
        self._job.check_background_wait(since)
