"""Raising Ctrl-C at the same place on all ranks, so that they can still save together.

The signal reaches the ranks at different moments. A rank that raised at once would leave another waiting in a backward
pass that it never joins. So where an interrupted rank could raise, it waits until either all ranks wait at that
position (`loop_position.py`), and raises, or some rank is further on, and goes on to the next such place. While a loop
trains, only the end of an iteration is such a place.

A rank that waits inside torch runs no signal handler, so its `Monitor` publishes its position. A rank that has
waited too long for the others raises where it is. One that goes on, and reaches no such place, needs a second Ctrl-C.
The keys in the store:

    furthest              the furthest position that any rank has published
    stops at/<position>   how many ranks wait there
"""

import threading
import time

from torch.distributed import Store

from fabric._comm.watchdog.guarded_store import GuardedStore
from fabric._comm.watchdog.loop_position import LoopPosition

# In seconds.
_POLL = 0.005
_CATCH_UP = 3.0  # for the ranks to reach one position, once their iterations have ended


class StopAgreement:
    """The `interrupts.Agreement` for a Ctrl-C that this rank has just had."""

    def __init__(self, store: GuardedStore, size: int, position: LoopPosition) -> None:
        self._store, self._size, self._position = store, size, position
        position.interrupted_at = time.monotonic()
        self._seconds_left = self._time_limit()
        """How much longer this rank waits for the others to stop with it."""

    def may_raise(self, is_held: bool) -> bool:
        """Whether to raise here. This may wait for the other ranks."""
        position, patience = self._position, self._position.patience()
        interrupted_at = position.interrupted_at
        assert interrupted_at is not None
        is_at_end, position.is_at_end_of_iteration = position.is_at_end_of_iteration, False
        is_training = interrupted_at - position.trained_at < patience
        if is_held or (is_training and not is_at_end and time.monotonic() < interrupted_at + patience):
            self._store.use(position.publish)
            return False
        if self._store.use(self._others_have_gone_on):
            if is_at_end:
                position.advance()
            return False
        return True

    def end(self) -> None:
        """The interrupt is about to be raised. The next one is agreed at another position."""
        self._position.interrupted_at = None
        self._position.advance()

    def check_wait(self, since: float) -> None:
        """End a collective that holds Ctrl-C back, if its partners do not come. A step, a save or a load goes on."""
        interrupted_at = self._position.interrupted_at
        if interrupted_at is None or self._position.firm_holds > 0:
            return
        is_overdue = time.monotonic() > max(since, interrupted_at) + self._time_limit()
        if is_overdue and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    def _others_have_gone_on(self, store: Store) -> bool:
        """Wait here. Returns False once all ranks do, the time is up, or some rank has finished."""
        key, arriving, deadline = f"stops at/{self._position.now()}", 1, time.monotonic() + self._seconds_left
        while time.monotonic() < deadline and not store.check(["finished"]):
            if not self._position.publish(store):  # the rank that is further on may have seen all here, and raised
                self._seconds_left = deadline - time.monotonic()
                return store.add(key, 0) < self._size
            if store.add(key, arriving) >= self._size:
                break
            arriving = 0
            time.sleep(_POLL)
        return False

    def _time_limit(self) -> float:
        return 2 * self._position.patience() + _CATCH_UP
