"""Letting one thread at a time make calls. The ranks pair their calls by order, so two at once could be mixed up."""

import threading

from fabric._core.tensors import torch_private


class Turn:
    """Which thread is in a call, and how deeply its calls are nested.

    Autograd runs a device's hooks on a thread of its own, while the thread that has called backward waits. Those two
    count as one: either may make calls inside a call of the other.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.owner: threading.Thread | None = None
        """The thread that has begun the outermost call, or None if autograd's has."""
        self.home = threading.current_thread()
        """The thread that has joined the job."""
        self._lock = threading.Lock()

    def enter(self) -> bool:
        """Go one call deeper. Returns False if another thread is in a call."""
        thread = threading.current_thread()
        is_nested = self.depth and self.owner in (thread, None)
        if not is_nested and self._lock.acquire(blocking=False):
            self.owner = None if thread is not self.home and torch_private.is_inside_backward() else thread
        elif not is_nested and not torch_private.is_inside_backward():
            return False
        self.depth += 1
        return True

    def leave(self) -> None:
        """End the innermost call. After the outermost one, any thread may enter."""
        self.depth -= 1
        if not self.depth:
            self._lock.release()
