"""The check beside a collective on a device, for which the host does not wait. `checks.py` gives its message."""

import time

from fabric._comm.transports import failed_checks
from fabric._comm.transports.base import Channel

_MAX_DESCRIPTION_BYTES = 1024
_MAX_PENDING_CHECKS = 256


def post(channel: Channel, header: bytes, digest: bytes, description: list[str], advice: str | None) -> None:
    """Start a check that all ranks have this `digest`. A later call raises a difference, or else the watchdog does."""
    pending = channel.watchdog.state.pending_checks
    pending.finish(wait=len(pending.queue) > _MAX_PENDING_CHECKS)
    call, since = channel.watchdog.current, time.monotonic()
    # The description goes along, since the other ranks will have moved on by the time that it is needed.
    read = channel.post(header + "\n".join(description).encode()[:_MAX_DESCRIPTION_BYTES], digest)

    def has_passed(wait: bool) -> bool:
        messages = read(wait)
        if messages is None:
            channel.watchdog.check_wait(since, call)
        elif not all(message.startswith(digest) for message in messages):
            raise failed_checks.error_for(channel, messages, None, advice)
        return messages is not None

    pending.queue.append(has_passed)
    pending.finish(wait=False)
