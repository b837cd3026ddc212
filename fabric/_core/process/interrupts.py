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
    """How the ranks of a job choose where to raise. The main thread makes all of these calls."""

    def note(self, event: str) -> None:
        """Follow the loop: "backward", "step", "step ended", "batch" or "checkpoint ended"."""

    def begin(self) -> None:
        """This rank has had a Ctrl-C."""

    def may_raise(self, is_held: bool) -> bool:
        """Whether to raise here. This may wait for the other ranks."""

    def end(self) -> None:
        """The interrupt is about to be raised."""


class _State:
    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.holds = 0
        self.firm_holds = 0
        self.is_pending = False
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
    if _state.agreement is not None:
        _state.agreement.begin()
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
    _state.is_pending, _state.loop = False, None
    if _state.agreement is not None:
        _state.agreement.end()
    raise KeyboardInterrupt


def _install() -> None:
    with contextlib.suppress(ValueError):  # an embedded interpreter may have no signals
        signal.signal(signal.SIGINT, _on_sigint)


def is_installed() -> bool:
    """Whether Ctrl-C goes to fabric's handler."""
    return _signal.getsignal(_signal.SIGINT) is _on_sigint


def is_firmly_held() -> bool:
    """Whether the main thread is in a step, a save or a load."""
    return _state.firm_holds > 0


def agree_through(agreement: Agreement | None) -> None:
    """From now on, let `agreement` say when to raise. None ends that."""
    _state.agreement = agreement
    if agreement is not None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _install()


def begin_hold() -> bool:
    """Begin a hold, unless this is not the main thread. Returns whether it has, and `end_hold` must follow."""
    if get_ident() != _state.main_thread:
        return False
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:  # a notebook restores it for each cell
        _install()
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
    if _state.agreement is not None and not is_first:
        _state.agreement.note("batch")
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
    """A hold as a context. `begins` and `ends` are its events for `Agreement.note`.

    A firm one lasts however long its work takes. Any other gives way once the ranks' time to agree has run out.
    """

    def __init__(self, begins: str = "", ends: str = "", is_firm: bool = False) -> None:
        self._begins, self._ends, self._is_firm = begins, ends, is_firm

    def __enter__(self) -> None:
        if begin_hold():
            if _state.agreement is not None:
                _state.agreement.note(self._begins)
            _state.firm_holds += self._is_firm

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if get_ident() == _state.main_thread:
            _state.firm_holds -= self._is_firm
            _state.has_stepped |= self is during_step
            if _state.agreement is not None:
                _state.agreement.note(self._ends)
            end_hold(error is not None)


during_backward = _Hold("backward")
during_step = _Hold("step", "step ended", is_firm=True)
during_checkpoint = _Hold(ends="checkpoint ended", is_firm=True)


def _reset_in_child() -> None:
    global _state
    _state = _State()
    _state.main_thread = get_ident()
    if is_installed():
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_reset_in_child)
