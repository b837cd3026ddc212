"""Telling a rank's threads apart, in a way that means the same on every rank.

The ranks pair their calls by order. Two threads may take their turns in another order on each rank, and would then get
each other's results. So each call carries the label of its thread, and the ranks compare that too.
"""

import re
import threading
import weakref
from collections import Counter

_SERIAL_NUMBER = re.compile(r"^(Thread|ThreadPoolExecutor|Dummy)-\d+")  # it counts threads that only some ranks have


class ThreadLabels:
    """A label is the thread's name without Python's serial number, and its place among the threads of that name."""

    def __init__(self) -> None:
        self._labels: weakref.WeakKeyDictionary[threading.Thread, str] = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()

    def of_this_thread(self) -> str:
        """The label of the calling thread."""
        own = threading.current_thread()
        if own not in self._labels:
            name = _name(own)
            for thread in threading.enumerate():  # in the order in which they were started
                if thread not in self._labels and _name(thread) == name:
                    self._counts[name] += 1
                    self._labels[thread] = f"{name} #{self._counts[name]}"
        return self._labels[own]


def _name(thread: threading.Thread) -> str:
    return _SERIAL_NUMBER.sub(r"\1", thread.name)
