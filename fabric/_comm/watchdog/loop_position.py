"""How far a rank's loop has come, so that all ranks can raise a Ctrl-C at the same place (`ctrl_c.py`).

A rank's *position* is the number of its latest call, and how many steps and ends of iterations have followed it. An
iteration ends with the request for the next batch or, in a loop with no set-up loader, with the optimizer's step.
"""

import json
import math
import time

from torch.distributed import Store

from fabric._comm.watchdog.call_log import CallLog

_MIN_PATIENCE, _MAX_PATIENCE = 2.0, 50.0  # seconds
_FIRM_HOLDS = {"step": 1, "step ended": -1, "checkpoint": 1, "checkpoint ended": -1}


class LoopPosition:
    """Follows the events that `interrupts.py` reports. Its times are by `time.monotonic`."""

    def __init__(self, log: CallLog) -> None:
        self._log, self._passed = log, (0, 0)
        self.interrupted_at: float | None = None
        """When this rank had the Ctrl-C that it has yet to raise."""
        self.trained_at = self._stepped_at = -math.inf
        self.firm_holds = 0
        """How many steps, saves and loads are under way. These hold Ctrl-C however long they take."""
        self._iteration_seconds = 0.0
        self._has_just_stepped = self._batches_follow_steps = self.is_at_end_of_iteration = False

    def note(self, event: str) -> None:
        """Follow the loop, to know where its iterations end and how long they take."""
        is_end_of_iteration = False
        self.firm_holds += _FIRM_HOLDS.get(event, 0)
        if event == "backward":
            self._batches_follow_steps &= not self._has_just_stepped
            self.trained_at, self._has_just_stepped = time.monotonic(), False
        elif event == "step":
            self.advance()
        elif event == "step ended":
            now = time.monotonic()
            if now - self._stepped_at < _MAX_PATIENCE:  # it falls slowly, since two optimizers may step in a row
                self._iteration_seconds = max(now - self._stepped_at, self._iteration_seconds * 0.75)
            self.trained_at = self._stepped_at = now
            is_end_of_iteration, self._has_just_stepped = not self._batches_follow_steps, True
        elif event == "batch":
            self._batches_follow_steps |= self._has_just_stepped
            is_end_of_iteration, self._has_just_stepped = self._has_just_stepped, False
        elif event == "checkpoint ended" and self.interrupted_at is not None:
            self.interrupted_at = time.monotonic()  # the time that it took does not count
        if is_end_of_iteration and self.interrupted_at is None:
            self.advance()
        elif is_end_of_iteration:
            self.is_at_end_of_iteration = True  # the agreement, which follows at once, stops here or advances

    def now(self) -> tuple[int, int]:
        """This rank's position."""
        return max(self._passed, (self._log.current.number, 0))

    def advance(self) -> None:
        """Go on to the next position, with no new call."""
        number, passed = self.now()
        self._passed = number, passed + 1

    def patience(self) -> float:
        """The seconds within which an iteration ends, if the loop is still training."""
        return min(_MIN_PATIENCE + 2 * self._iteration_seconds, _MAX_PATIENCE)

    def publish(self, store: Store) -> bool:
        """Make this rank's position the furthest, unless another's is further. Returns whether it is the furthest."""
        position, furthest = list(self.now()), ""
        while not furthest or json.loads(furthest) < position:
            furthest = store.compare_set("furthest", furthest, json.dumps(position)).decode()
        return json.loads(furthest) == position
