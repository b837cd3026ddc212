"""Confirming that all ranks are in the same call, with the same kind of data, before tensors move.

Every rank has a small message of three parts, with a newline between them:

    digest     of the call's name, its thread, and its *subject*, such as the shapes and dtypes of the data
    location   the call's name, the user's line and the thread, as JSON, so that the error needs no further message
    payload    whatever the caller wants to exchange

On the CPU a rank waits for the others' messages (`checked_exchange`). Beside a collective on a device, the host must
not wait, so the rank only posts its message, and compares the answers later (`posted_checks.py`).
"""

import functools
import hashlib
import json
from collections.abc import Callable

from fabric._comm.transports.base import Channel, Transport
from fabric._core.process.callsite import show_site

Describe = Callable[[], list[str]]
"""Gives a subject in words, one fact to a line."""

_DIGEST_LENGTH = 16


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
    digest = header[:_DIGEST_LENGTH]
    messages = channel.compare(header + payload, digest + payload)  # the lines may differ
    if len(messages) == 1:
        return [payload] * channel.size
    if all(message.startswith(digest) for message in messages):
        return [message.split(b"\n", 2)[2] for message in messages]
    from fabric._comm.transports import failed_checks

    raise failed_checks.error_for(channel, messages, describe, advice)


def check_same(
    transport: Transport, on_cpu: bool, subject: object, describe: Describe, advice: str | None = None
) -> None:
    """Check that all ranks have the same `subject`: at once on the CPU, and on a device without waiting."""
    if on_cpu:
        checked_exchange(transport, subject, describe=describe, advice=advice)
    else:
        from fabric._comm.collectives.posted_checks import post

        header = _header(transport.channel, subject)
        post(transport.channel, header, header[:_DIGEST_LENGTH], describe(), advice)


def _header(channel: Channel, subject: object) -> bytes:
    call, round = channel.watchdog.current, channel.watchdog.log.next_round()
    digest = hashlib.blake2b(repr((call.name, call.thread, round, subject)).encode(), digest_size=_DIGEST_LENGTH // 2)
    return digest.hexdigest().encode() + _location(call.name, call.site, call.thread, round)


@functools.lru_cache(256)
def _location(name: str, site: tuple[str, int], thread: str, round: int) -> bytes:
    return f"\n{json.dumps([name, show_site(*site), thread, round])}\n".encode()
