"""Keeping a CPU rank's resident memory near what it uses, while FSDP frees one block's weights after another.

glibc pads each aligned allocation, so the hole that a tensor leaves is just too small for the next one of its size.
A forward would then leave the whole model resident. Pages that are given back must be faulted in again, so that is
done only when the process is about to outgrow the most that it has needed. No setting of the allocator is changed.
"""

import ctypes
import mmap
from pathlib import Path

_MIN_SLACK_BYTES = 2**27  # less than this is not worth the page faults
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class HeapTrimmer:
    """For Linux. With another C library than glibc it does nothing."""

    def __init__(self) -> None:
        self._most_needed = 0
        """The most bytes that were resident just after a trim."""

    def trim_if_grown(self) -> None:
        """Give the heap's free pages back to the system, if they would otherwise raise the peak."""
        slack = max(self._most_needed // 10, _MIN_SLACK_BYTES)
        if _malloc_trim is not None and _resident_bytes() > self._most_needed + slack:
            _malloc_trim(0)
            self._most_needed = max(self._most_needed, _resident_bytes())


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
