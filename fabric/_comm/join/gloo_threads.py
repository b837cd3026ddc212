"""Letting gloo's threads come to rest before Python exits.

Such a thread wakes the caller of a collective, and only then lets go of its tensors, for which it needs the GIL. On a
busy machine Python may have begun to exit by then, and the process aborts. torch has no call that waits for these
threads, so Linux is asked what they are doing.
"""

import contextlib
import time
from pathlib import Path

THREAD_NAME = "pt_gloo_runloop"
_PATIENCE = 5.0  # seconds


def wait_until_idle() -> None:
    """Return once none of gloo's threads is running, or ready to run."""
    deadline = time.monotonic() + _PATIENCE
    while any(map(_is_busy, Path("/proc/self/task").glob("*/stat"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_busy(stat: Path) -> bool:
    """Reading releases the GIL, so a thread that was waiting for it counts as ready to run."""
    with contextlib.suppress(OSError):  # the thread has ended
        return f"({THREAD_NAME}) R".encode() in stat.read_bytes()
    return False
