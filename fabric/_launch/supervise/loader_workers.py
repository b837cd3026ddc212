"""How a loader worker outlives the signals that ask its job to stop."""

import multiprocessing
import os
import signal
import threading

from fabric._launch.supervise.stop_signals import STOP_SIGNALS


def outlive_stop_signals() -> None:
    """Keep a loader worker alive when a scheduler signals the whole job, since the loop still needs batches.

    torch ends its workers with SIGTERM too, so the signal is not ignored: it is obeyed if the parent sent it.
    """
    signal.signal(signal.SIGINT, lambda *_: None)  # the loop may finish its iteration after Ctrl-C, too
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()
    owner = getattr(multiprocessing.parent_process(), "pid", parent)  # not the parent, under a fork server

    def obey_parent() -> None:
        while os.getppid() == parent:
            info = signal.sigtimedwait(STOP_SIGNALS, 0.5)
            if info is not None and info.si_pid == owner:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=obey_parent, daemon=True).start()
