"""The signals with which a scheduler asks a job to stop."""

import os
import signal
import sys

from fabric._core.process import exit_hooks

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class ExitOnSignal:
    """A handler that stands for a signal's default action. It ends the process too, but lets the loggers write."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a fork, such as a pool's worker
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if not exit_hooks.has_failed():  # the signal may come again while the exit handlers run
            exit_hooks.mark_failed()
            sys.exit(128 + number)
