"""Recording the spans of a `Timeline`: as seconds for `Fabric.report`, and as labels for torch's profiler.

One span is open at a time, so a wait inside a save counts as saving.

On a GPU the host runs ahead of the device, so its own clock says little. There a span lies between two events on the
device's stream, which measures how long the device went without work. Events are read once they have happened, so the
host never waits for one before the report.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, TypeVar

from torch.profiler import record_function

from fabric._core.tensors import torch_private

T = TypeVar("T")
_NO_LABEL = nullcontext()


class Event(Protocol):
    """A point in time, with the methods of a recorded `torch.Event`."""

    def query(self) -> bool:
        """Whether it has happened."""

    def elapsed_time(self, end: Any, /) -> float:
        """The milliseconds from this event to `end`."""


class HostEvent:
    """The present moment, by the host's clock."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "HostEvent", /) -> float:
        return 1000 * (end._seconds - self._seconds)


@dataclass
class Measurement:
    """The spans since `start`. `record_event` gives an event for the present point of the rank's work."""

    record_event: Callable[[], Event]
    thread: int = field(default_factory=threading.get_ident)
    """The loop's thread. What others wait for, such as one that prefetches batches, does not hold the loop up."""
    seconds: dict[Enum, float] = field(default_factory=lambda: defaultdict(float))
    """By `timeline.Activity`."""
    batches: int = 0
    _unread: deque[tuple[Enum, Event, Event]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.start = self.record_event()

    def add(self, activity: Enum, start: Event) -> None:
        """Count a span that ends now."""
        self._unread.append((activity, start, self.record_event()))
        self.read_events()

    def read_events(self) -> None:
        """Add up the spans whose events have happened."""
        while self._unread and self._unread[0][2].query():
            activity, start, end = self._unread.popleft()
            self.seconds[activity] += start.elapsed_time(end) / 1000


class Recorder:
    """The span that is open on one rank, and the measurement to which it is added."""

    def __init__(self) -> None:
        self.measurement: Measurement | None = None
        self._open: tuple[Enum, Event | None, Any] | None = None
        """The activity under way, the event at its start, and its label in the profiler."""

    @contextmanager
    def span(self, activity: Enum, call: str) -> Iterator[None]:
        """A span, unless one is open already."""
        has_begun = self.begin(activity, call)
        try:
            yield
        finally:
            if has_begun:
                self.end()

    def begin(self, activity: Enum, call: str) -> bool:
        """Begin a span. Returns False if one is open already, or this thread's waits do not count."""
        if self._open is not None or not self._is_on_loops_thread():
            return False
        label = record_function(f"fabric.{call}: {activity.value}") if torch_private.is_profiling() else _NO_LABEL
        label.__enter__()
        self._open = activity, self.measurement.record_event() if self.measurement else None, label
        return True

    def end(self) -> None:
        """End the span that is open, if there is one."""
        if self._open is None:
            return
        (activity, start, label), self._open = self._open, None
        label.__exit__(None, None, None)
        if self.measurement is not None and start is not None:
            self.measurement.add(activity, start)

    def _is_on_loops_thread(self) -> bool:
        if self.measurement is None or self.measurement.thread == threading.get_ident():
            return True
        return torch_private.is_inside_backward()  # on autograd's thread for the device

    def fetch(self, activity: Enum, batches: Iterator[T]) -> T:
        """The next batch, with a span for the wait."""
        measurement = self.measurement
        if measurement is None or measurement.thread != threading.get_ident():
            with self.span(activity, "loader"):
                return next(batches)
        if self._open is None and isinstance(measurement.start, HostEvent) and not torch_private.is_profiling():
            # The same span without events or a label, whose calls would add 5% to a very small step.
            self._open, start = (activity, None, _NO_LABEL), time.perf_counter()
            try:
                batch = next(batches)
            finally:
                self._open = None
                measurement.seconds[activity] += time.perf_counter() - start
        else:
            with self.span(activity, "loader"):
                batch = next(batches)
        measurement.batches += 1
        return batch
