"""The status record in which a rank says where it is. The errors about ranks are worked out from these records."""

import json
import os
import sys
import threading
import time
import traceback
from typing import NamedTuple

from torch.distributed import Store

from fabric import _launch
from fabric._comm.watchdog.call_log import RankState
from fabric._core.process.callsite import is_users, show_site

Frame = tuple[str, int, str]
"""A file, a line, and the name of a function."""

_LAUNCHER = os.path.dirname(_launch.__file__) + os.sep
_WAITS_REPORT_WITHIN = 1.0  # seconds; a wait in fabric's own code calls the watchdog several times as often


class Status(NamedTuple):
    """One rank's record. It is JSON in the store, under `status/<rank>`."""

    written_at: float
    """By the rank's own clock. A record that is no longer renewed is that of a rank which cannot answer."""
    calls: list[tuple[int, str, str]]
    """The number, name and site of its recent calls in the whole job."""
    call_numbers: dict[str, int]
    """The number of its latest call in each of its groups."""
    is_waiting: bool
    """Whether it is known to be waiting for other ranks."""
    stack: list[Frame]


def publish(store: Store, rank: int, state: RankState) -> None:
    """Renew this rank's record."""
    calls = [(call.number, call.name, show_site(*call.site)) for call in state.logs[""].recent.copy()]
    status = Status(time.monotonic(), calls, state.call_numbers(), is_recent(state.waited_at), stack_of(state.caller))
    store.set(f"status/{rank}", json.dumps(status))


def is_recent(waited_at: float) -> bool:
    """Whether a wait that was under way at that moment still is."""
    return time.monotonic() - waited_at < _WAITS_REPORT_WITHIN


def stack_of(thread: threading.Thread) -> list[Frame]:
    """The user's frames of a thread and its innermost one, last. If it has ended, those of one that outlasts it."""
    alive = [other for other in threading.enumerate() if other.is_alive() and not other.daemon]
    shown = thread if thread.is_alive() or not alive else alive[0]
    innermost = sys._current_frames().get(shown.ident or 0)
    frames: list[Frame] = []
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if frames and frame.f_code.co_filename.startswith(_LAUNCHER):  # what has started the rank says nothing
            break
        if not frames or is_users(frame.f_code.co_filename):
            frames.append((frame.f_code.co_filename, line or 0, frame.f_code.co_name))
    return frames[::-1]
