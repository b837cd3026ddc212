"""What must run when a process ends, and where its failure is reported.

This is global because a process ends once. atexit alone would not do: multiprocessing skips it, and an error in
one of its handlers leaves the exit status at 0.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

_tasks: list[tuple[int, Callable[[], None]]] = []
_listener: Callable[[BaseException], None] | None = None
_failed = False


def at_end(task: Callable[[], None]) -> None:
    """Run `task` when this process ends, before those that were registered earlier."""
    if not _tasks:
        atexit.unregister(finish_or_die)
        atexit.register(finish_or_die)
    _tasks.append((os.getpid(), task))


def finish() -> None:
    """Run the tasks, all of them, and raise the first error."""
    errors = []
    while _tasks:
        pid, task = _tasks.pop()
        try:
            if pid == os.getpid():  # a forked child inherits its parent's tasks, and must not run them
                task()
        except Exception as error:
            mark_failed()
            errors.append(error)
    if errors:
        raise errors[0]


def finish_or_die() -> None:
    """Run the tasks, and exit with a non-zero status if one fails."""
    try:
        finish()
    except Exception as error:
        die(error)


def report_to(listener: Callable[[BaseException], None]) -> None:
    """Send this process's failure to its supervisor, which prints only the first failure of the job."""
    global _listener, _failed
    _listener = listener
    _failed = False
    vars(sys).pop("last_value", None)  # a fork of a notebook inherits the error of an earlier cell


def report(error: BaseException) -> None:
    """Announce the error that ends this process."""
    mark_failed()
    flush()
    if _listener is None:
        sys.__excepthook__(type(error), error, error.__traceback__)
    else:
        _listener(error)


def mark_failed() -> None:
    """Note that this process has failed, so that its exit tasks do not wait for other ranks."""
    global _failed
    _failed = True


def has_failed() -> bool:
    """Whether this process has failed. Python sets `sys.last_value` for an exception that nothing caught."""
    return _failed or hasattr(sys, "last_value")


def is_ending_after_failure() -> bool:
    """Whether this process has failed and is about to end. A notebook or a prompt goes on after an error."""
    return _failed or (has_failed() and not hasattr(sys, "ps1"))


def die(error: BaseException) -> NoReturn:
    """Report an error and exit at once. Works from any thread, whatever the main one is stuck in."""
    report(error)
    flush()
    os._exit(1)


def flush() -> None:
    """Write out what has been printed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
