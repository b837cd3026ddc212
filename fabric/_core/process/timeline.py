"""Where a rank's time goes: the spans in which it does not compute, for `Fabric.report` and for torch's profiler.

One span is open at a time, so a wait inside a save counts as saving. Nothing is recorded unless a report has been asked
for, or the profiler is on.

On a GPU the host runs ahead of the device, so its own clock says little. There a span lies between two events on the
device's stream, which measures how long the device went without work. Events are read once they have happened, so the
host never waits for one before the report.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, TypeVar

from torch.profiler import record_function

from fabric._core.tensors import torch_private

T = TypeVar("T")
_NO_SPAN = nullcontext()


class Activity(str, Enum):
    """What a rank does in a span. The values appear in the profiler."""

    DATA = "waiting for data"
    RANKS = "waiting for ranks"
    SAVING = "saving"
    LOADING = "loading"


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
    seconds: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(Activity, 0.0))
    batches: int = 0
    _unread: deque[tuple[Activity, Event, Event]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.start = self.record_event()

    def add(self, activity: Activity, start: Event) -> None:
        """Count a span that ends now."""
        self._unread.append((activity, start, self.record_event()))
        self.read_events()

    def read_events(self) -> None:
        """Add up the spans whose events have happened."""
        while self._unread and self._unread[0][2].query():
            activity, start, end = self._unread.popleft()
            self.seconds[activity] += start.elapsed_time(end) / 1000


class Timeline:
    """The spans of one rank."""

    def __init__(self) -> None:
        self.measurement: Measurement | None = None
        self._open: tuple[Activity, Event | None, Any] | None = None
        """The activity under way, the event at its start, and its label in the profiler."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Timeline":
        """The copy of a loader spends the same rank's time."""
        return self

    def is_recording(self) -> bool:
        """Whether spans are measured or labelled."""
        return self.measurement is not None or torch_private.is_profiling()

    def span(self, activity: Activity, call: str) -> AbstractContextManager[None]:
        """A context for a span. `call` is the name of the user's call, for the label."""
        return self._span(activity, call) if self.is_recording() else _NO_SPAN

    @contextmanager
    def _span(self, activity: Activity, call: str) -> Iterator[None]:
        has_begun = self.begin(activity, call)
        try:
            yield
        finally:
            if has_begun:
                self.end()

    def begin(self, activity: Activity, call: str) -> bool:
        """Begin a span, for a hook that cannot use `span`. Returns False if none is needed, or one is open already."""
        if self._open is not None or not self.is_recording() or not self._is_on_loops_thread():
            return False
        label = record_function(f"fabric.{call}: {activity.value}") if torch_private.is_profiling() else _NO_SPAN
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

    def waiting_for_data(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield the batches, with a span for the fetching of each."""
        while True:
            try:
                batch = self._fetch(batches) if self.is_recording() else next(batches)
            except StopIteration:
                return
            yield batch

    def _fetch(self, batches: Iterator[T]) -> T:
        measurement = self.measurement
        if measurement is None or measurement.thread != threading.get_ident():
            with self.span(Activity.DATA, "loader"):
                return next(batches)
        if self._open is None and isinstance(measurement.start, HostEvent) and not torch_private.is_profiling():
            # The same span without events or a label, whose calls would add 5% to a very small step.
            self._open, start = (Activity.DATA, None, _NO_SPAN), time.perf_counter()
            try:
                batch = next(batches)
            finally:
                self._open = None
                measurement.seconds[Activity.DATA] += time.perf_counter() - start
        else:
            with self.span(Activity.DATA, "loader"):
                batch = next(batches)
        measurement.batches += 1
        return batch
