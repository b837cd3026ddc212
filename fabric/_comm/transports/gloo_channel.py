"""The channel over a gloo group that carries nothing else.

Gloo aborts the process if ranks bring tensors of unequal sizes. So messages have a group of their own, and every
exchange begins with the same operation: an all-reduce of four integers, the *summary*. A rank that is in another call,
or in the user's own torch.distributed call, then just waits, and the watchdog can name it.

The summary tells whether all ranks have the same key, and the length of the longest message. Usually the keys are
equal, and nothing more is sent, so a check costs a rank the same bytes however large the job is. Otherwise the messages
follow in an all-gather. If some rank has only posted its message and gone on, the check has failed, and later summaries
are queued on the group. The messages then go through the store, and serve only as the text of the error.
"""

import hashlib
import struct
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from fabric._comm.transports.base import Channel, indivisible
from fabric._comm.watchdog.watchdog import CollectiveWatchdog

_SUMMARY = struct.Struct("4q")
_LENGTH = struct.Struct("q")
_NO_KEY = -1
_SHORT_BYTES = 1016  # a broadcast of up to this length takes one operation
_TICK = timedelta(seconds=0.2)
_NO_TIMEOUT = timedelta(days=365)  # the watchdog keeps the time, since it knows which waits have no limit


class _Summary(NamedTuple):
    """Each field is the maximum over the ranks."""

    key: int
    negated_key: int
    length: int
    is_posted: int

    @property
    def keys_are_equal(self) -> bool:
        return self.key == -self.negated_key != _NO_KEY


class Messages(Channel):
    """All ranks construct this together. torch.distributed does not know of its group."""

    def __init__(self, store: dist.Store, rank: int, size: int, watchdog: CollectiveWatchdog) -> None:
        super().__init__(rank, size, watchdog)
        self.exchanges_cheaply = size <= 3  # the cost of an all-gather grows with the ranks
        self.store = store
        self._summaries = 0
        store.add("arrived", 1)  # gloo would wait for a missing rank where neither the watchdog nor Ctrl-C can end it
        self.wait_for_count(store, "arrived")
        self._group: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, _NO_TIMEOUT)
        self._background: Messages | None = None
        self.subgroups: dict[dist.ProcessGroup, Messages] = {}
        """The channels of the process groups that this rank has used. All its Fabrics share them."""

    @override
    def exchange(self, message: bytes) -> list[bytes]:
        return self.compare(message, None)

    @override
    @indivisible
    def compare(self, message: bytes, key: bytes | None) -> list[bytes]:
        summary = self._finish_summary(*self._start_summary(message, key, is_posted=False))
        if summary.keys_are_equal:
            return [message]
        if summary.is_posted:
            from fabric._comm.transports import failed_checks

            messages = failed_checks.through_store(self, self.store, self._summaries, message, wait=True)
            raise failed_checks.error_for(self, messages, None, None)
        own = _padded(message, summary.length)
        rows = [torch.empty_like(own, device="cpu") for _ in range(self.size)]
        self._wait(self._group.allgather([rows], [own]))
        return [_unpadded(row) for row in rows]

    @override
    def post(self, message: bytes, key: bytes) -> Callable[[bool], list[bytes] | None]:
        self.watchdog.raise_if_abandoned()
        work, fields = self._start_summary(message, key, is_posted=True)
        number = self._summaries

        def read(wait: bool) -> list[bytes] | None:
            if not wait and not work.is_completed():
                return None
            if self._finish_summary(work, fields).keys_are_equal:
                return [message]
            from fabric._comm.transports import failed_checks

            return failed_checks.through_store(self, self.store, number, message, wait) or None

        return read

    @override
    @indivisible
    def gather(self, message: bytes) -> list[bytes]:
        own = _padded(message, self._finish_summary(*self._start_summary(message, None, is_posted=False)).length)
        rows = [torch.empty_like(own, device="cpu") for _ in range(self.size if self.rank == 0 else 0)]
        self._wait(self._group.gather(rows, own, 0))
        return [_unpadded(row) for row in rows]

    @override
    @indivisible
    def broadcast(self, message: bytes, src: int) -> bytes:
        row = _padded(message[:_SHORT_BYTES], _SHORT_BYTES, stated_length=len(message))
        self._wait(self._group.broadcast(row, src))
        (length,) = _LENGTH.unpack_from(row.numpy().data)
        if length > _SHORT_BYTES:
            row = _padded(message, length)
            self._wait(self._group.broadcast(row, src))
        return message if self.rank == src else _unpadded(row)

    @override
    def background(self) -> "Messages":
        if self._background is None:
            from fabric._comm.watchdog.background import BackgroundWatchdog

            store = dist.PrefixStore("background", self.store)
            self._background = Messages(store, self.rank, self.size, BackgroundWatchdog(self.watchdog))
        return self._background

    def _start_summary(self, message: bytes, key: bytes | None, is_posted: bool) -> tuple[dist.Work, Tensor]:
        number = _NO_KEY if key is None else int(hashlib.blake2b(key, digest_size=8).hexdigest(), 16) >> 1
        fields = torch.frombuffer(bytearray(_SUMMARY.pack(number, -number, len(message), is_posted)), dtype=torch.int64)
        self._summaries += 1
        return self._group.allreduce(fields, dist.ReduceOp.MAX), fields

    def _finish_summary(self, work: dist.Work, fields: Tensor) -> _Summary:
        self._wait(work)
        return _Summary(*fields.tolist())

    def _wait(self, work: dist.Work) -> None:
        since = time.monotonic()
        while not work.is_completed():
            try:
                work.wait(_TICK)
                break
            except RuntimeError as error:
                # Either the tick has passed, or the work has failed, which the last wait raises again.
                if "timed out" not in str(error).lower() and not work.is_completed():
                    raise  # a signal handler's
            self.watchdog.check_wait(since)
        work.wait()


def _padded(message: bytes, length: int, stated_length: int | None = None) -> Tensor:
    """A tensor with room for `length` bytes, which holds the message's length and then the message."""
    row = bytearray(_LENGTH.size + length)
    _LENGTH.pack_into(row, 0, stated_length or len(message))
    row[_LENGTH.size : _LENGTH.size + len(message)] = message
    return torch.frombuffer(row, dtype=torch.uint8)


def _unpadded(row: Tensor) -> bytes:
    data = row.numpy().data
    (length,) = _LENGTH.unpack_from(data)
    return data[_LENGTH.size : _LENGTH.size + length].tobytes()
