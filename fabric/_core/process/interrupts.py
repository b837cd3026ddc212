"""Holding a first Ctrl-C until the work under way has ended, so that `except KeyboardInterrupt: save(...)` is safe.

Python raises KeyboardInterrupt between any two instructions: in an optimizer that has updated half of the weights, or
half-way through a collective. So fabric's handler takes the place of Python's. Outside a *hold* it raises at once, as
Python's does. Inside one it only notes the signal, and the end of the outermost hold raises. A second Ctrl-C is never
held, and a handler that the script has installed is never replaced.

A loop over a set-up loader holds it too, until it asks for its next batch, since a batch counts as consumed once it is
yielded.

In a job of several ranks, all must also stop at the same place. There an `Agreement` has the last word on when to
raise (`_comm/watchdog/ctrl_c.py`).

This is global because a process has one handler. Only the main thread's holds count, since only it gets signals.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enums, at ten times the cost
import contextlib
import os
import signal
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Protocol


class Agreement(Protocol):
    """How the ranks of a job choose where to raise one Ctrl-C."""

    def may_raise(self, is_held: bool) -> bool:
        """Whether to raise here. This may wait for the other ranks."""

    def end(self) -> None:
        """The interrupt is about to be raised."""


class _State:
    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.holds = 0
        self.is_pending = False
        self.note: Callable[[str], None] | None = None
        self.begin_agreement: Callable[[], Agreement] | None = None
        self.agreement: Agreement | None = None
        self.loop: object = None
        """The pass over a loader whose iteration is under way."""
        self.has_stepped = False
        """Whether that iteration has had an optimizer step."""


_state = _State()


def _on_sigint(*_: object) -> None:
    if _state.is_pending:
        _raise()
    _state.is_pending = True
    if _state.begin_agreement is not None:
        _state.agreement = _state.begin_agreement()
    elif _state.loop is not None:
        with contextlib.suppress(OSError):  # not through a logger, whose stream the main thread may be writing to
            os.write(2, b"\nfabric: stopping before the next batch. Press Ctrl-C again to stop at once.\n")
    _raise_if_due()


def _raise_if_due() -> None:
    if _state.agreement is None:
        if not _state.holds and _state.loop is None:
            _raise()
    elif _state.agreement.may_raise(_state.holds > 0):
        _raise()


def _raise() -> None:
    if _state.agreement is not None:
        _state.agreement.end()
    _state.is_pending, _state.loop, _state.agreement = False, None, None
    raise KeyboardInterrupt


def agree_through(note: Callable[[str], None], begin_agreement: Callable[[], Agreement]) -> None:
    """Begin an agreement at each Ctrl-C. `note` follows the loop: it gets "batch", and the events of the holds."""
    if begin_hold():
        _state.note, _state.begin_agreement = note, begin_agreement
        end_hold()


def end_agreements(note: Callable[[str], None]) -> None:
    """Let this process raise by itself again, if `note` is that of its job."""
    if _state.note == note:
        _state.note = _state.begin_agreement = _state.agreement = None


def begin_hold() -> bool:
    """Begin a hold, unless this is not the main thread. Returns whether it has, and `end_hold` must follow."""
    if get_ident() != _state.main_thread:
        return False
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:  # a notebook restores it for each cell
        with contextlib.suppress(ValueError):  # an embedded interpreter may have no signals
            signal.signal(signal.SIGINT, _on_sigint)
    _state.holds += 1
    return True


def end_hold(has_failed: bool = False) -> None:
    """End a hold, and raise the interrupt that it has held. After a failure there is no better place to wait for."""
    _state.holds -= 1
    if _state.is_pending and not _state.holds and get_ident() == _state.main_thread:
        if has_failed:
            _raise()
        _raise_if_due()


def before_next_batch(loop: object, is_for_training: Callable[[], bool], is_first: bool = False) -> None:
    """Say that a pass over a loader is asked for a batch, so that the program is done with the one before.

    An iteration ends at the first such call after an optimizer step. Unless the pass `is_for_training`, it also ends
    at the next call for the same pass, but not at one for another, which may be zipped with it or be a validation.
    """
    if not begin_hold():
        return
    if _state.note is not None and not is_first:
        _state.note("batch")
    if _state.has_stepped or (_state.is_pending and _state.loop is loop and not is_for_training()):
        _state.loop, _state.has_stepped = None, False
    end_hold()
    if _state.loop is None:
        _state.loop = loop


def end_loop(loop: object) -> None:
    """Say that a pass has ended. This does not raise, since Python may be deleting the iterator."""
    if _state.loop is loop:
        _state.loop = None


class _Hold:
    """A hold as a context. Its events are its name, and that name followed by " ended"."""

    def __init__(self, name: str) -> None:
        self._begins, self._ends = name, f"{name} ended"

    def __enter__(self) -> None:
        if begin_hold() and _state.note is not None:
            _state.note(self._begins)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == _state.main_thread:
            _state.has_stepped |= self is during_step
            if _state.note is not None:
                _state.note(self._ends)
            end_hold(error is not None)


during_backward = _Hold("backward")
during_step = _Hold("step")
during_checkpoint = _Hold("checkpoint")


def _reset_in_child() -> None:
    global _state
    _state = _State()
    _state.main_thread = get_ident()
    if signal.getsignal(signal.SIGINT) is _on_sigint:
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_reset_in_child)
