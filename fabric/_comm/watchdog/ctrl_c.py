"""Raising Ctrl-C at the same place on all ranks, so that they can still save together.

The signal reaches the ranks at different moments. A rank that raised at once would leave another waiting in a backward
pass that it never joins. So each rank has a *position*: the number of its latest call, and how far it has come since.
Where an interrupted rank could raise, it waits until either all ranks wait at that position, and raises, or some rank
is further on, and goes on to the next such place. While a loop trains, only the end of an iteration is such a place:
the request for the next batch or, in a loop with no set-up loader, the end of the optimizer's step.

A rank that waits inside torch runs no signal handler, so its `Monitor` publishes its position. A rank that has
waited too long for the others raises where it is. One that goes on, and reaches no such place, needs a second Ctrl-C.
The keys in the store:

    furthest              the furthest position that any rank has published
    stops at/<position>   how many ranks wait there
"""

import json
import math
import threading
import time

from torch.distributed import Store

from fabric._comm.watchdog.call_log import CallLog
from fabric._comm.watchdog.guarded_store import GuardedStore
from fabric._core.process import interrupts

# In seconds.
_POLL = 0.005
_MIN_PATIENCE, _MAX_PATIENCE = 2.0, 50.0  # for an iteration to end
_CATCH_UP = 3.0  # beyond that, for the ranks to reach one position


class StopAgreement:
    """See `interrupts.Agreement`."""

    def __init__(self, store: GuardedStore, size: int, log: CallLog) -> None:
        self._store, self._size, self._log = store, size, log
        self._passed = (0, 0)
        """The number of a call, and how many steps and ends of iterations have followed it."""
        self._interrupted_at: float | None = None
        self._seconds_left = 0.0
        """How much longer this rank waits for the others to stop with it."""
        self._is_in_charge = False
        self._trained_at = self._stepped_at = -math.inf
        self._iteration_seconds = 0.0
        self._has_just_stepped = self._batches_follow_steps = self._is_at_end_of_iteration = False

    def take_charge(self) -> None:
        """From now on, say when Ctrl-C is raised. Only the main thread gets signals."""
        if threading.current_thread() is threading.main_thread():
            self._is_in_charge = True
            interrupts.agree_through(self)

    def close(self) -> None:
        """From now on, let this rank raise by itself."""
        if self._is_in_charge:
            self._is_in_charge = False
            interrupts.agree_through(None)

    def note(self, event: str) -> None:
        """Follow the loop, to know where its iterations end and how long they take."""
        is_end_of_iteration = False
        if event == "backward":
            self._batches_follow_steps &= not self._has_just_stepped
            self._trained_at, self._has_just_stepped = time.monotonic(), False
        elif event == "step":
            self._advance()
        elif event == "step ended":
            now = time.monotonic()
            if now - self._stepped_at < _MAX_PATIENCE:  # it falls slowly, since two optimizers may step in a row
                self._iteration_seconds = max(now - self._stepped_at, self._iteration_seconds * 0.75)
            self._trained_at = self._stepped_at = now
            is_end_of_iteration, self._has_just_stepped = not self._batches_follow_steps, True
        elif event == "batch":
            self._batches_follow_steps |= self._has_just_stepped
            is_end_of_iteration, self._has_just_stepped = self._has_just_stepped, False
        elif event == "checkpoint ended" and self._interrupted_at is not None:
            self._interrupted_at = time.monotonic()  # the time that it took does not count
        if is_end_of_iteration and self._interrupted_at is None:
            self._advance()
        elif is_end_of_iteration:
            self._is_at_end_of_iteration = True  # for the `may_raise` that follows at once

    def begin(self) -> None:
        """This rank has had a Ctrl-C."""
        self._interrupted_at, self._seconds_left = time.monotonic(), self._time_limit()

    def may_raise(self, is_held: bool) -> bool:
        """Whether to raise here. This may wait for the other ranks."""
        if self._interrupted_at is None:  # the signal came before the job began
            return not is_held
        is_at_end, self._is_at_end_of_iteration = self._is_at_end_of_iteration, False
        is_training = self._interrupted_at - self._trained_at < self._patience()
        if is_held or (is_training and not is_at_end and time.monotonic() < self._interrupted_at + self._patience()):
            self._store.use(self.publish_position)
            return False
        if self._store.use(self._others_have_gone_on):
            if is_at_end:
                self._advance()
            return False
        return True

    def end(self) -> None:
        """The interrupt is about to be raised. The next one is agreed at another position."""
        self._interrupted_at = None
        self._advance()

    def publish_position(self, store: Store) -> bool:
        """Make this rank's position the furthest, unless another's is further. Returns whether it is the furthest."""
        position, furthest = list(self._position()), ""
        while not furthest or json.loads(furthest) < position:
            furthest = store.compare_set("furthest", furthest, json.dumps(position)).decode()
        return json.loads(furthest) == position

    def check_wait(self, since: float) -> None:
        """End a collective that holds Ctrl-C back, if its partners do not come. A step, a save or a load goes on."""
        interrupted_at = self._interrupted_at
        if interrupted_at is None or interrupts.is_firmly_held():
            return
        is_overdue = time.monotonic() > max(since, interrupted_at) + self._time_limit()
        if is_overdue and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    def _others_have_gone_on(self, store: Store) -> bool:
        """Wait here. Returns False once all ranks do, the time is up, or some rank has finished."""
        key, arriving, deadline = f"stops at/{self._position()}", 1, time.monotonic() + self._seconds_left
        while time.monotonic() < deadline and not store.check(["finished"]):
            if not self.publish_position(store):  # the rank that is further on may have just seen all here, and raised
                self._seconds_left = deadline - time.monotonic()
                return store.add(key, 0) < self._size
            if store.add(key, arriving) >= self._size:
                break
            arriving = 0
            time.sleep(_POLL)
        return False

    def _position(self) -> tuple[int, int]:
        return max(self._passed, (self._log.current.number, 0))

    def _advance(self) -> None:
        number, passed = self._position()
        self._passed = number, passed + 1

    def _patience(self) -> float:
        return min(_MIN_PATIENCE + 2 * self._iteration_seconds, _MAX_PATIENCE)

    def _time_limit(self) -> float:
        return 2 * self._patience() + _CATCH_UP
