"""The few operations that a way of moving data between ranks must offer. They check nothing.

A `Transport` moves tensors. Beside it runs a `Channel`, which moves bytes between the same ranks' hosts.
"""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.distributed import ProcessGroup, Store
from typing_extensions import override

from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric.errors import UsageError

Method = TypeVar("Method", bound=Callable[..., Any])


class Channel(ABC):
    """Carries messages of any length, and involves no device."""

    exchanges_cheaply = True
    """Whether an `exchange` of small messages costs less than a `compare` and an `all_reduce` together."""

    def __init__(self, rank: int, size: int, watchdog: CollectiveWatchdog) -> None:
        self.rank, self.size, self.watchdog = rank, size, watchdog
        self.is_busy = False

    @abstractmethod
    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order."""

    @abstractmethod
    def background(self) -> "Channel":
        """A channel between the same ranks, for another thread. All ranks call this together."""

    def compare(self, message: bytes, key: bytes) -> list[bytes]:
        """Like `exchange`. But if all ranks give the same `key`, the result may be just `[message]`.

        A channel that spans machines does that, so that the usual case costs the same for any number of ranks.
        """
        return self.exchange(message)

    def post(self, message: bytes, key: bytes) -> Callable[[bool], list[bytes] | None]:
        """Start a `compare`. Returns a function of `wait` that gives its result, or None if that is not known yet."""
        messages = self.compare(message, key)
        return lambda wait: messages

    def gather(self, message: bytes) -> list[bytes]:
        """On rank 0, every rank's message, and on the others none. A check has shown that all ranks are here."""
        messages = self.exchange(message)
        return messages if self.rank == 0 else []

    def broadcast(self, message: bytes, src: int) -> bytes:
        """The message of rank `src`. The others give an empty one. A check has shown that all ranks are here."""
        return self.exchange(message)[src]

    def wait_for_count(self, store: Store, key: str) -> None:
        """Wait until every rank has added 1 to a key of the store."""
        since = time.monotonic()
        while store.add(key, 0) < self.size:
            self.watchdog.check_wait(since)
            time.sleep(min(0.1, 0.001 + (time.monotonic() - since) / 20))

    def raise_unless_free(self) -> None:
        """Raise if the ranks' messages no longer line up, or would not if one were sent now."""
        self.watchdog.raise_if_abandoned()
        if self.is_busy:
            raise UsageError(
                "This call was made while the rank was waiting in another, from a signal handler or a second thread. "
                "Let a handler only set a flag, or use fabric.should_stop()."
            )


def indivisible(method: Method) -> Method:
    """Mark a method of a channel that waits for other ranks. If an exception ends it, later calls raise."""

    @functools.wraps(method)
    def guarded(self: Channel, *args: Any) -> Any:
        self.raise_unless_free()
        try:
            self.is_busy = True
            return method(self, *args)
        except BaseException as error:
            self.watchdog.abandon(error)
            raise
        finally:
            self.is_busy = False

    return cast(Method, guarded)


class Transport(ABC):
    """Every tensor that it is given is contiguous, and has the same shape and dtype on all ranks."""

    name: str
    backend: str | None = None
    """The torch.distributed backend of `process_group`."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.rank, self.size, self.watchdog = channel.rank, channel.size, channel.watchdog

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: str) -> None:
        """Reduce the ranks' tensors in place. `op` is "sum", "product", "min" or "max"."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, stacked on a new first axis."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, src: int) -> None:
        """Overwrite the tensor with that of rank `src`."""

    @property
    def process_group(self) -> ProcessGroup | None:
        """The torch.distributed group of these ranks, if they have one."""
        return None

    def needs_device_copy(self, tensor: Tensor) -> bool:
        """Whether sending this CPU tensor takes device memory, because the backend moves only device tensors."""
        return False

    def flush_graph(self) -> None:
        """Start the operations that a lazy device has only recorded. Another rank may be waiting for them."""

    def average(self, tensor: Tensor) -> None:
        """Average gradients in place. Dividing first keeps fp16 from overflowing."""
        self.all_reduce(tensor.div_(self.size), "sum")


class LocalChannel(Channel):
    """The channel of a job that has one process."""

    def __init__(self) -> None:
        super().__init__(0, 1, CollectiveWatchdog())

    @override
    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    @override
    def background(self) -> Channel:
        return LocalChannel()


class LocalTransport(Transport):
    """Sends no tensors. It serves one process, and a background thread, which exchanges only objects."""

    name = "one process"

    @override
    def all_reduce(self, tensor: Tensor, op: str) -> None:
        assert self.size == 1

    @override
    def all_gather(self, tensor: Tensor) -> Tensor:
        assert self.size == 1
        return tensor.unsqueeze(0)

    @override
    def broadcast(self, tensor: Tensor, src: int) -> None:
        assert self.size == 1
