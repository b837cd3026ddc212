"""Confirming that all ranks are in the same call, with the same kind of data, before tensors move.

Every rank has a small message of three parts, with a newline between them:

    digest     of the call's name, its thread, and its *subject*, such as the shapes and dtypes of the data
    location   the call's name, the user's line and the thread, as JSON, so that the error needs no further message
    payload    whatever the caller wants to exchange

On the CPU a rank waits for the others' messages (`checked_exchange`). Beside a collective on a device, the host must
not wait, so the rank only posts its message, and compares the answers later (`check_same`).
"""

import functools
import hashlib
import json
import time
from collections.abc import Callable

from fabric._comm.transports.base import Channel, Transport
from fabric._core.process.callsite import show_site

Describe = Callable[[], list[str]]
"""Gives a subject in words, one fact to a line."""

_DIGEST_LENGTH = 16
_MAX_DESCRIPTION_BYTES = 1024
_MAX_PENDING_CHECKS = 256


def checked_exchange(
    transport: Transport,
    subject: object = None,
    payload: bytes = b"",
    describe: Describe = list,
    advice: str | None = None,
) -> list[bytes]:
    """Every rank's payload, provided that all ranks are in the same call with the same `subject`."""
    channel = transport.channel
    channel.watchdog.state.pending_checks.finish()
    transport.flush_graph()
    header = _header(channel, subject)
    messages = channel.compare(header + payload, header[:_DIGEST_LENGTH] + payload)  # the lines may differ
    if len(messages) == 1:
        return [payload] * channel.size
    if _all_agree(messages):
        return [message.split(b"\n", 2)[2] for message in messages]
    raise _error(channel, messages, describe, advice)


def check_same(
    transport: Transport, on_cpu: bool, subject: object, describe: Describe, advice: str | None = None
) -> None:
    """Check that all ranks have the same `subject`: at once on the CPU, and on a device without waiting."""
    if on_cpu:
        checked_exchange(transport, subject, describe=describe, advice=advice)
    else:
        _check_later(transport.channel, subject, describe, advice)


def _check_later(channel: Channel, subject: object, describe: Describe, advice: str | None) -> None:
    """Start a check without waiting for it. A later call raises a difference, or else the watchdog does."""
    pending = channel.watchdog.state.pending_checks
    pending.finish(wait=len(pending.queue) > _MAX_PENDING_CHECKS)
    call, since = channel.watchdog.current, time.monotonic()
    # The description goes along, since the other ranks will have moved on by the time that it is needed.
    description = "\n".join(describe()).encode()[:_MAX_DESCRIPTION_BYTES]
    header = _header(channel, subject)
    read = channel.post(header + description, header[:_DIGEST_LENGTH])

    def has_passed(wait: bool) -> bool:
        messages = read(wait)
        if messages is None:
            channel.watchdog.check_wait(since, call)
        elif not _all_agree(messages):
            raise _error(channel, messages, None, advice)
        return messages is not None

    pending.queue.append(has_passed)
    pending.finish(wait=False)


def _header(channel: Channel, subject: object) -> bytes:
    call, round = channel.watchdog.current, channel.watchdog.log.next_round()
    digest = hashlib.blake2b(repr((call.name, call.thread, round, subject)).encode(), digest_size=_DIGEST_LENGTH // 2)
    return digest.hexdigest().encode() + _location(call.name, call.site, call.thread, round)


@functools.lru_cache(256)
def _location(name: str, site: tuple[str, int], thread: str, round: int) -> bytes:
    return f"\n{json.dumps([name, show_site(*site), thread, round])}\n".encode()


def _all_agree(messages: list[bytes]) -> bool:
    return len({message[:_DIGEST_LENGTH] for message in messages}) == 1


def _error(channel: Channel, messages: list[bytes], describe: Describe | None, advice: str | None) -> Exception:
    from fabric._comm.transports import failed_checks

    return failed_checks.error_for(channel, messages, describe, advice)
