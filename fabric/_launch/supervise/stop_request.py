"""`should_stop()`: turning SIGTERM and SIGUSR1 into a request to stop, for as long as a job listens for one.

This is global because a process has one handler for each signal.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, at ten times the cost
import atexit
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from types import FrameType
from typing import Any
from weakref import WeakSet

from fabric._launch.detect import current_rank
from fabric._launch.supervise.stop_signals import STOP_SIGNALS, ExitOnSignal

_listeners: WeakSet[object] = WeakSet()
_requested = False
_pipe: tuple[int, int] | None = None
"""Becomes readable at a stop signal, if a thread other than the main one has begun to listen."""


class _Handler:
    """Notes the request, and calls the handler that it has replaced."""

    def __init__(self, earlier: Any) -> None:
        self.earlier: Any = signal.SIG_DFL if earlier is None else earlier  # None was not set from Python

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _requested
        _requested = _requested or bool(_listeners)
        if _is_programs_handler(self.earlier):
            self.earlier(number, frame)
        elif not _listeners and _signal.getsignal(number) is self:  # the Fabric that listened no longer exists
            signal.signal(number, self.earlier)
            signal.raise_signal(number)


def is_requested(listener: object) -> bool:
    """Whether this process has had a stop signal. From this call on, one does not end it while `listener` exists."""
    _listeners.add(listener)
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if not isinstance(_signal.getsignal(number), _Handler):
                signal.signal(number, _Handler(signal.getsignal(number)))
    elif _pipe is None and not current_rank.is_replica_thread():  # the main thread's replica makes the same call
        _listen_off_the_main_thread()
    return _has_had_signal()


def note_stop() -> None:
    """The job is stopping. This rank's own signal may still be on its way, and must not make its end a failure."""
    global _requested
    _requested = True
    atexit.unregister(_ignore_from_now_on)
    atexit.register(_ignore_from_now_on)


def _ignore_from_now_on() -> None:
    """Python takes its handlers away early in its shutdown, but a signal that is ignored stays so."""
    for number in STOP_SIGNALS:
        if _requested and isinstance(_signal.getsignal(number), _Handler):
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def until_end(listener: object, has_other_ranks: bool) -> Iterator[None]:
    """Give the signals back at the end of this block, if `listener` has begun to listen inside it."""
    listened_before = listener in _listeners
    try:
        yield
    finally:
        # A launcher passes a scheduler's signal on, so it may come again while the job's last save is written.
        if not listened_before and not (has_other_ranks and _has_had_signal()):
            _listeners.discard(listener)
            if not _listeners:
                _give_back()


def reset() -> None:
    """Forget what a new rank has inherited from the process that forked it."""
    global _requested
    _listeners.clear()
    _give_back()
    _requested = False


def _is_programs_handler(handler: object) -> bool:
    return callable(handler) and not isinstance(handler, ExitOnSignal)


def _has_had_signal() -> bool:
    return _requested or (_pipe is not None and bool(wait([_pipe[0]], timeout=0)))


def _listen_off_the_main_thread() -> None:
    """Only the main thread may set a Python handler. Any may set faulthandler's, which writes a traceback to a file."""
    global _pipe
    _pipe = os.pipe()
    os.set_blocking(_pipe[1], False)
    for number in STOP_SIGNALS:
        faulthandler.register(number, _pipe[1], all_threads=False, chain=_is_programs_handler(signal.getsignal(number)))


def _give_back(numbers: Sequence[signal.Signals] = STOP_SIGNALS) -> None:
    global _pipe, _requested
    _requested = _has_had_signal()
    if _pipe is not None:
        for number in STOP_SIGNALS:
            faulthandler.unregister(number)
        for descriptor in _pipe:
            os.close(descriptor)
        _pipe = None
    for number in numbers:
        handler = _signal.getsignal(number)
        if isinstance(handler, _Handler) and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler.earlier)


os.register_at_fork(after_in_child=lambda: _give_back([signal.SIGTERM]))  # with which a pool ends its workers
