"""Following the calls that all ranks must make together, and ending a wait that cannot succeed.

To begin a call, a thread holds Ctrl-C back (`CallScope`), takes its `Turn`, and numbers the call in the `CallLog`. In a
healthy job that is all. Whatever waits for other ranks calls `check_wait` several times a second. That raises once the
call's time is up, with the ranks that are missing, or once the rank's `Monitor` has found the ranks out of step.

A rank that leaves a wait by any exception no longer knows what the others have received from it. So it *abandons* the
job: its later calls raise. The same goes for a rank on which two threads make calls at once.
"""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from torch.distributed import PrefixStore, Store

from fabric._comm.watchdog.call_log import FINISHED, Call, CallLog, RankState
from fabric._comm.watchdog.monitor import LONG_WAIT, Monitor
from fabric._comm.watchdog.thread_turns import Turn
from fabric._core.process import exit_hooks, interrupts
from fabric._core.process.callsite import show_site
from fabric.errors import OutOfStepError, RankFailedError, UsageError

if TYPE_CHECKING:
    from fabric._comm.watchdog.failed_calls import FailedCalls
    from fabric._comm.watchdog.thread_labels import ThreadLabels


class CollectiveWatchdog:
    """Use as `with watchdog.call("save"):`. A call made inside another one counts as part of the outer one.

    Args:
        store: A connection to the job's store. Without one, the watchdog only numbers the calls.
        rank: This rank's index in the whole job.
        members: The ranks that are watched, by their indices in the whole job.
        timeout: Seconds that a call may wait, unless it has a limit of its own.
        serves_store: Whether the store lives in this process, and so ends with it.
        parent: For a subgroup, the watchdog of the whole job, whose store and monitor it shares.
        group_name: For a subgroup, a name that all its ranks know it by.
    """

    def __init__(
        self,
        store: Store | None = None,
        rank: int = 0,
        members: Sequence[int] = (0,),
        timeout: float = math.inf,
        *,
        serves_store: bool = False,
        parent: "CollectiveWatchdog | None" = None,
        group_name: str = "",
    ) -> None:
        self.rank, self.members = rank, members
        self._timeout, self._serves_store, self._group_name = timeout, serves_store, group_name
        self._store: Store | None = parent._store if parent else store
        self.state: RankState = parent.state if parent else RankState()
        self.log = self.state.logs[group_name] = CallLog(timeout)
        self.monitor: Monitor | None = parent.monitor if parent else None
        if store is not None:
            self.monitor = Monitor(store, rank, len(members), timeout, self.state)
        self._turn, self._parent = Turn(), parent

    @property
    def current(self) -> Call:
        """The call under way, or else the latest one."""
        return self.log.current

    @property
    def in_charge(self) -> "CollectiveWatchdog":
        """The watchdog whose call is under way. A subgroup may communicate within a call of the whole job."""
        parent = self._parent
        return parent if parent is not None and parent.log.is_in_call and not self.log.is_in_call else self

    def call_numbers(self) -> dict[str, int]:
        """The number of this rank's latest call in each of its groups."""
        return self.state.call_numbers()

    def part_of_store(self, prefix: str) -> Store | None:
        """A part of the job's store, if it has one, for notes that need no call. Never block on it."""
        return None if self._store is None else PrefixStore(f"{prefix} {self._group_name}", self._store)

    # Calls

    def call(self, name: str, timeout: float | None = None, is_continued: bool = False) -> AbstractContextManager[None]:
        """The context of a call. If it `is_continued`, a next call of the same name is a part of it."""
        if len(self.members) == 1:  # nothing is paired, so any number of threads may be in calls
            return nullcontext()
        return CallScope(self, name, timeout or self._timeout, is_continued)

    def begin(self, name: str, timeout: float, is_continued: bool) -> None:
        """Begin a call, unless this thread is in one already."""
        self.raise_if_abandoned()
        if not self._turn.enter():
            self.log.abandoned = (
                UsageError,
                f"one thread of rank {self.rank} has called {name} while another thread was in {self.current.name}.\n"
                "The ranks pair their calls by order, so two threads could get each other's results. Make all calls "
                "from one thread, or give each thread a process group of its own, and pass that as `group`.",
            )
            self.raise_if_abandoned()
        if self._turn.depth == 1:
            self.log.begin(name, timeout, self._label_of_caller(), is_continued)

    def end(self, error: BaseException | None) -> None:
        """End what `begin` has begun."""
        is_outermost = self._turn.depth == 1
        try:
            if is_outermost and isinstance(error, Exception):
                self.failed_calls.explain(error, self.abandon)
            elif is_outermost and error is not None:
                self.abandon(error)
            elif is_outermost:  # another thread may have abandoned the job, and its call been paired with this one
                self.raise_if_abandoned()
        finally:
            if is_outermost:
                self.log.end()
            self._turn.leave()

    def _label_of_caller(self) -> str:
        thread = self._turn.owner
        if thread is None:  # autograd's, which acts for the one that has called backward
            return self.current.thread
        self.state.caller = thread
        return "" if thread is self._turn.home else self._labels.of_this_thread()

    @cached_property
    def _labels(self) -> "ThreadLabels":
        from fabric._comm.watchdog.thread_labels import ThreadLabels

        return ThreadLabels()

    # Abandoning

    def abandon(self, error: BaseException) -> None:
        """Note that `error` has ended a wait half-way, so that this rank's later calls could get wrong data."""
        where = " at ".join(filter(None, [self.current.name, show_site(*self.current.site)]))
        cause = f"{type(error).__name__}: {error}".strip(": ").splitlines()[0]
        self.log.abandoned = self.log.abandoned or (
            OutOfStepError,
            f"rank {self.rank} has left {where} half-way, so the ranks can no longer communicate ({cause})\n"
            "Start the job again, and resume from its last checkpoint.",
        )

    def raise_if_abandoned(self) -> None:
        """Raise if this rank can no longer tell which of the others' messages belong to which of its calls."""
        if self.log.abandoned is not None:
            kind, reason = self.log.abandoned
            raise kind(reason)

    # Waiting

    def check_wait(self, since: float, call: Call | None = None) -> None:
        """Raise if a wait that began at `since`, by `time.monotonic`, cannot end or has lasted too long."""
        if call is None and self.in_charge is not self:
            self.in_charge.check_wait(since)
            return
        call, monitor, waited = call or self.current, self.monitor, time.monotonic() - since
        if monitor is not None and threading.current_thread() is not monitor.thread:  # which polls the pending checks
            monitor.raise_error()
            if monitor.stop_agreement is not None:
                monitor.stop_agreement.check_wait(since)
            self.raise_if_abandoned()
            self.state.waited_at = time.monotonic()
            if monitor.others_abandoned and not self._group_name and waited > LONG_WAIT:
                raise RankFailedError(monitor.others_abandoned)
        if monitor is not None and self.log.may_take_any_time and call is self.current:
            if monitor.has_no_heartbeat(since, call.timeout):
                raise self.failed_calls.timed_out(call)
        elif waited > call.timeout:
            raise self.failed_calls.timed_out(call)

    @cached_property
    def failed_calls(self) -> "FailedCalls":
        """What makes the errors for this group's calls."""
        from fabric._comm.watchdog.failed_calls import FailedCalls

        return FailedCalls(self.rank, self.members, self._group_name, self._timeout, self.state, self.monitor)

    # The end of the job

    def stop(self) -> None:
        """End the monitor's thread."""
        if self.monitor is not None:
            self.monitor.stop()

    def close(self) -> None:
        """Finish the pending checks, and say that this rank has finished. Raises if the ranks are out of step."""
        try:
            if not exit_hooks.has_failed():
                self.state.pending_checks.finish()
            if self.monitor is not None and self.log.abandoned is not None and not exit_hooks.has_failed():
                self.monitor.look_now()  # so that the others know why it has stopped making calls
        except RuntimeError as error:
            self.failed_calls.explain_peer_loss(error)
            raise
        finally:
            self.stop()
        if self.monitor is not None and self.log.abandoned is None and not exit_hooks.has_failed():
            self.log.begin(FINISHED, math.inf)
            self.monitor.announce_exit(self._serves_store)


class CallScope:
    """The `with` block of a call, which holds a first Ctrl-C back until its end."""

    __slots__ = ("_arguments", "_is_held", "_watchdog")

    def __init__(self, watchdog: CollectiveWatchdog, name: str, timeout: float, is_continued: bool) -> None:
        self._watchdog, self._arguments = watchdog, (name, timeout, is_continued)

    def __enter__(self) -> None:
        self._is_held = interrupts.begin_hold()
        try:
            self._watchdog.begin(*self._arguments)
        except BaseException:
            if self._is_held:
                interrupts.end_hold(has_failed=True)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._watchdog.end(error)
        finally:
            if self._is_held:
                interrupts.end_hold(has_failed=error is not None)
