"""Finishing a call on another thread, as a background save does."""

from collections.abc import Callable
from datetime import timedelta

from fabric._comm.communicator import Communicator
from fabric._comm.transports.base import LocalTransport


def for_background(comm: Communicator, work: Callable[[Communicator], None]) -> Callable[[], None]:
    """Make `work`, the rest of the `long_call` under way, a function for another thread. All ranks call this.

    It gets a communicator of its own, over which it may exchange objects while the loop goes on.
    """
    own = Communicator(LocalTransport(comm.transport.channel.background()), comm.device, timedelta.max)
    state, call = comm.watchdog.state, comm.watchdog.current

    def run() -> None:
        state.background_call = call
        try:
            work(own)
        finally:
            state.background_call = None

    return run
