"""The errors for checks that have failed, worked out from the ranks' messages. `checks.py` gives their form."""

import json
from collections.abc import Callable

from torch.distributed import Store

from fabric._comm.transports.base import Channel
from fabric._comm.watchdog import error_texts
from fabric._core.process.callsite import show_site


def error_for(
    channel: Channel, messages: list[bytes], describe: Callable[[], list[str]] | None, advice: str | None
) -> Exception:
    """The error that says how the messages differ. Without `describe`, their payloads describe the ranks' data."""
    _, locations, payloads = zip(*(message.split(b"\n", 2) for message in messages), strict=True)
    names, sites, threads, rounds = zip(*map(json.loads, locations), strict=True)
    ranks = channel.watchdog.members
    error: Exception
    if len(set(threads)) > 1:
        error = error_texts.different_threads(" or ".join(sorted(set(names))), sites, threads, ranks)
    elif len(set(names)) > 1:
        return error_texts.out_of_step(list(zip(names, sites, strict=True)), ranks)
    elif len(set(rounds)) > 1:
        error = error_texts.different_rounds(names[0], sites, rounds, ranks)
    else:
        texts = payloads if describe is None else channel.exchange("\n".join(describe()).encode())
        descriptions = [text.decode(errors="ignore").splitlines() for text in texts]
        return error_texts.different_data(names[0], sites, descriptions, ranks, advice)
    channel.watchdog.abandon(error)  # some call now lacks its partner
    return error


def error_for_operations(channel: Channel, operation: str) -> Exception:
    """The error for ranks that have all just seen that they send different tensors. `operation` is this rank's."""
    call = channel.watchdog.in_charge.current
    own = json.dumps([call.name, show_site(*call.site), operation]).encode()
    names, sites, operations = zip(*map(json.loads, channel.exchange(own)), strict=True)
    if len(set(names)) > 1:
        return error_texts.out_of_step(list(zip(names, sites, strict=True)), channel.watchdog.members)
    return error_texts.out_of_step_within(names[0], sites, operations, channel.watchdog.members)


def through_store(channel: Channel, store: Store, number: int, message: bytes, wait: bool) -> list[bytes]:
    """The messages of a failed check that some rank has only posted. Without `wait`, none unless all are there."""
    keys = [f"failed/{number}/{rank}" for rank in range(channel.size)]
    if not store.check([keys[channel.rank]]):  # this may be repeated
        store.set(keys[channel.rank], message)  # type: ignore[arg-type]
        store.add(f"failed/{number}", 1)
    if wait:
        channel.wait_for_count(store, f"failed/{number}")
    return store.multi_get(keys) if store.check(keys) else []
