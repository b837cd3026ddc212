"""Recording the signals that a launcher gets, so that its supervisor can pass them on to the ranks."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fabric._launch.supervise.stop_signals import STOP_SIGNALS


@contextmanager
def record_signals() -> Iterator[list[int]]:
    """Inside this block, the signals that would end this process are added to a list instead."""
    received: list[int] = []
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGHUP, *STOP_SIGNALS):
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup stays in force
            earlier_handlers[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
