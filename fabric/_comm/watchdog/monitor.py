"""The thread that speaks for a rank which may be stuck. It sends nothing while the rank keeps making new calls.

Once a rank has made no new call for a while, the thread keeps renewing its status record (`status.py`). If the rank is
in call n, it also *claims* n: it writes the call's name under n in the job's store, unless a name is there already. A
rank that exits claims its next number with the name "finished". Two names for one number prove that the ranks are out
of step. A rank that is merely slow claims nothing, so it is never blamed. On a device the host runs ahead of the
collectives, and may get stuck many calls later, so there a rank claims all its recent calls.

These keys spare a waiting rank from reading the others' records until something is wrong:

    call/<n>     the name that was first claimed for number n
    conflict     a number that has been claimed with two names
    abandoned    why some rank can make no more calls
    heartbeats   a count to which a rank keeps adding while its part of a save or load takes long
    finished     set once some rank has come to the end of the user's code
    exited       how many ranks have exited
"""

import math
import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING

from torch.distributed import Store

from fabric._comm.watchdog import status
from fabric._comm.watchdog.call_log import AFTER_THE_USERS_CODE, RankState
from fabric._comm.watchdog.guarded_store import GuardedStore
from fabric._comm.watchdog.loop_position import LoopPosition
from fabric._core.process import exit_hooks, interrupts
from fabric._core.process.callsite import show_site
from fabric._core.process.log import logger
from fabric.errors import FabricError

if TYPE_CHECKING:
    from fabric._comm.watchdog.ctrl_c import StopAgreement
    from fabric._comm.watchdog.verdicts import Verdicts

# In seconds.
LONG_WAIT = 1.5  # a rank that has made no new call for this long says where it is
_TICK = 0.5
_MAX_INTERVAL = 5.0
_LINGER = 10.0  # how long the rank that serves the store stays for the others to finish


class Monitor:
    """One for each rank. It starts its thread at once."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float, state: RankState) -> None:
        self._store, self._rank, self._size, self._timeout = GuardedStore(store), rank, size, timeout
        self._state, self._log = state, state.logs[""]
        self._interval = max(_TICK, min(timeout / 20, _MAX_INTERVAL))
        """The longest time between two renewals of the record, and between two heartbeats."""
        self._position = LoopPosition(self._log)
        self.stop_agreement: StopAgreement | None = None
        self.others_abandoned: str | None = None
        """Why some rank can make no more calls."""
        self._error: FabricError | None = None
        self._error_was_raised = False
        self._last_claimed = self._heartbeats = 0
        self._heartbeat_at, self._others_finished_at = -math.inf, math.inf
        self._stopped = threading.Event()
        self.thread = threading.Thread(target=self._run, name="fabric-watchdog", daemon=True)
        self.thread.start()

    # The thread

    def _run(self) -> None:
        spoke_at = -math.inf
        while self._error is None and not self._stopped.wait(_TICK):
            self._poll_checks()
            now = time.monotonic()
            idle = now - self._log.began_at
            if idle >= LONG_WAIT and now - spoke_at >= min(idle / 10, self._interval):
                spoke_at = now
                self._store.use(self._speak)
                self._store.use(self._listen)
                if self._store.has_gone:  # with the rank that served it
                    self._others_finished_at = min(self._others_finished_at, now)
                if idle > 0.9 * min(self._timeout, self._log.current.timeout):
                    self.verdicts.warn_if_overdue(self._size, self._timeout, self._others_finished_at)
        # A wait in fabric's own code raises the error. One inside torch cannot, so the process must end.
        if self._error is not None and not self._stopped.wait(2 * _TICK) and not self._error_was_raised:
            exit_hooks.die(self._error)

    def _poll_checks(self) -> None:
        try:
            self._state.pending_checks.finish(wait=False)
        except FabricError as error:
            self._error = error
        except RuntimeError:
            pass  # another rank has gone, which the main thread finds out for itself

    def _speak(self, store: Store) -> None:
        """Tell the other ranks where this one is."""
        log, state = self._log, self._state
        status.publish(store, self._rank, state)
        if not status.is_recent(state.waited_at):  # inside torch it may have had a Ctrl-C, and cannot say so itself
            self._position.publish(store)
        if log.current.name in AFTER_THE_USERS_CODE:
            store.set("finished", "")
        stuck_in = log.recent.copy() if not state.eager else [log.current] if log.is_in_call else []
        for call in stuck_in:
            if call.number > self._last_claimed:
                self._last_claimed = call.number
                logger.debug("rank %d is at call %d: %s %s", self._rank, call.number, call.name, show_site(*call.site))
                if store.compare_set(f"call/{call.number}", "", call.name).decode() != call.name:
                    store.compare_set("conflict", "", str(call.number))
        if log.abandoned is not None:
            store.set("abandoned", log.abandoned[1])

    def _listen(self, store: Store) -> None:
        """Take in what the other ranks have said, and exchange heartbeats with them during a save or load."""
        state = self._state
        if self._error is None and store.check(["conflict"]):
            self._error = self.verdicts.out_of_step(int(store.get("conflict")), self._size)
            return
        if store.check(["abandoned"]):
            self.others_abandoned = store.get("abandoned").decode()
        if store.check(["finished"]):
            self._others_finished_at = min(self._others_finished_at, time.monotonic())
        if state.background_call is not None or self._log.may_take_any_time:
            # A later save or load only waits for the one in the background.
            waited_at = state.waited_at if state.background_call is None else state.background_waited_at
            if (heartbeats := store.add("heartbeats", int(not status.is_recent(waited_at)))) > self._heartbeats:
                self._heartbeats, self._heartbeat_at = heartbeats, time.monotonic()

    # What the rank's own threads call

    @cached_property
    def verdicts(self) -> "Verdicts":
        """What reads the other ranks' records."""
        from fabric._comm.watchdog.verdicts import Verdicts

        return Verdicts(self._store, self._rank, self._state, patience=self._interval + 2 * LONG_WAIT)

    def agree_on_ctrl_c(self) -> None:
        """From now on, raise Ctrl-C where the other ranks do."""

        def begin_agreement() -> "StopAgreement":
            from fabric._comm.watchdog.ctrl_c import StopAgreement

            self.stop_agreement = StopAgreement(self._store, self._size, self._position)
            return self.stop_agreement

        interrupts.agree_through(self._position.note, begin_agreement)

    def has_no_heartbeat(self, since: float, seconds: float) -> bool:
        """Whether, in a wait that began at `since`, no rank has been seen to work for so many seconds."""
        delay = 3 * self._interval  # more than it takes one rank to send a heartbeat and another to see it
        return time.monotonic() - max(since, self._heartbeat_at) > seconds + delay and not self._stopped.is_set()

    def raise_error(self) -> None:
        """Raise if the ranks have been found to be out of step."""
        if self._error is not None:
            self._error_was_raised = True
            raise self._error from None

    def look_now(self) -> None:
        """After a failure, do at once what the thread does. The store may be stuck too, so this has a time limit."""
        self.verdicts.use_store(self._speak, self._listen)

    def stop(self) -> None:
        """End the thread. One that returned from torch while Python is exiting would abort the process."""
        interrupts.end_agreements(self._position.note)
        self._stopped.set()
        self.thread.join(2 * LONG_WAIT + 1)
        self._store.close()

    def announce_exit(self, serves_store: bool) -> None:
        """Claim the rank's last call. Raises if that shows the ranks to be out of step."""

        def announce(store: Store) -> None:
            self._speak(store)
            self._listen(store)
            store.add("exited", 1)
            deadline = time.monotonic() + _LINGER
            while serves_store and store.add("exited", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.005)  # the others need the store to finish
                self._listen(store)
                if self._error is not None:
                    deadline = min(deadline, time.monotonic() + 2 * _TICK)
            if serves_store:  # the rank that has exited last may have found a conflict
                self._listen(store)

        self._store.use(announce)
        self._store.close()
        if not self._error_was_raised:
            self.raise_error()
