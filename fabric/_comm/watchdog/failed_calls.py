"""The error with which a call ends when it has timed out or lost a rank. torch's own errors do not say which rank."""

import math
import re
import time
from collections.abc import Callable, Sequence

from fabric._comm.watchdog import error_texts
from fabric._comm.watchdog.call_log import Call, RankState
from fabric._comm.watchdog.monitor import Monitor
from fabric._launch.supervise.failure import is_peer_loss
from fabric.errors import FabricError, RankFailedError

_TORCH_TIMED_OUT = re.compile(r"Timed out waiting \d+ ?ms")


class FailedCalls:
    """The errors for one group of ranks. The arguments are those of its `CollectiveWatchdog`."""

    def __init__(
        self, rank: int, members: Sequence[int], group: str, timeout: float, state: RankState, monitor: Monitor | None
    ) -> None:
        self._rank, self._members, self._group, self._timeout = rank, members, group, timeout
        self._state, self._log, self._monitor = state, state.logs[group], monitor
        self._has_timed_out = False

    def explain(self, error: Exception, abandon: Callable[[BaseException], None]) -> None:
        """If `error` has ended a call and is torch's about other ranks, raise one that names them."""
        log = self._log
        if isinstance(error, RuntimeError) and not isinstance(error, FabricError):
            # The first rank whose time is up closes its connections, and so ends the others' waits a little early.
            limit = math.inf if log.may_take_any_time else log.current.timeout
            is_late = time.monotonic() - log.began_at > 0.9 * limit
            if _TORCH_TIMED_OUT.search(str(error)) or (is_late and is_peer_loss(error)):
                timed_out = self.timed_out(log.current)
                abandon(timed_out)
                raise timed_out from None
        self.explain_peer_loss(error)

    def explain_peer_loss(self, error: Exception) -> None:
        """If the error only says that a rank has gone, and that rank finished early, raise the out-of-step error."""
        if self._monitor is not None and not self._group and is_peer_loss(error) and not self._has_timed_out:
            self._monitor.look_now()
            self._monitor.raise_error()

    def timed_out(self, call: Call) -> RankFailedError:
        """The error for a call whose time is up, with the ranks that are missing."""
        self._has_timed_out = True
        missing = self._monitor.verdicts.missing(self._group, call, self._members) if self._monitor else None
        if missing is not None and (self._log.may_take_any_time or call is self._state.background_call):
            missing = error_texts.Missing(missing.stacks, have_arrived=True)  # all ranks have begun such a call
        seconds = self._timeout if call.timeout == math.inf else call.timeout  # torch's waits keep their limit
        return error_texts.timed_out(self._rank, seconds, call, missing)
