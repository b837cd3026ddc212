"""The first part of Python's exit, in which it ends thread pools and waits for threads."""

import concurrent.futures.thread  # noqa: F401  (see `before_thread_pools_end`)
import contextlib
import os
import threading
from collections.abc import Callable


def before_thread_pools_end(task: Callable[[], None]) -> None:
    """Run `task`, which must not raise, as soon as the main thread's work has ended.

    Python shuts thread pools down before it runs exit handlers, and clients of object storage need them. This runs
    earlier still, being registered after the pools' own.
    """
    pid = os.getpid()
    with contextlib.suppress(RuntimeError):  # that moment has passed
        threading._register_atexit(lambda: task() if pid == os.getpid() else None)  # type: ignore[attr-defined]


def wait_for_threads() -> None:
    """Do what Python does first when a program ends: wait for thread pools, and for threads that are no daemons."""
    threading._shutdown()  # type: ignore[attr-defined]
