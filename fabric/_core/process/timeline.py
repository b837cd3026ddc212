"""Where a rank's time goes: the *spans* in which it does not compute, for `Fabric.report` and for torch's profiler.

Nothing is recorded unless a report has been asked for, or the profiler is on. Then `spans.py` does the work.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeVar

from fabric._core.tensors import torch_private

if TYPE_CHECKING:
    from fabric._core.process.spans import Recorder

T = TypeVar("T")
_NO_SPAN = nullcontext()


class Activity(str, Enum):
    """What a rank does in a span. The values appear in the profiler."""

    DATA = "waiting for data"
    RANKS = "waiting for ranks"
    SAVING = "saving"
    LOADING = "loading"


class Timeline:
    """The spans of one rank."""

    _recorder: "Recorder | None" = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Timeline":
        """The copy of a loader spends the same rank's time."""
        return self

    def recorder(self) -> "Recorder":
        """What records the spans."""
        if self._recorder is None:
            from fabric._core.process.spans import Recorder

            self._recorder = Recorder()
        return self._recorder

    def is_recording(self) -> bool:
        """Whether spans are measured or labelled."""
        return (self._recorder is not None and self._recorder.measurement is not None) or torch_private.is_profiling()

    def span(self, activity: Activity, call: str) -> AbstractContextManager[None]:
        """A context for a span. `call` is the name of the user's call, for the label."""
        return self.recorder().span(activity, call) if self.is_recording() else _NO_SPAN

    def end(self) -> None:
        """End the span that a hook has begun through the recorder, if there is one."""
        if self._recorder is not None:
            self._recorder.end()

    def waiting_for_data(self, batches: Iterator[T]) -> Iterator[T]:
        """Yield the batches, with a span for the fetching of each."""
        while True:
            try:
                batch = self.recorder().fetch(Activity.DATA, batches) if self.is_recording() else next(batches)
            except StopIteration:
                return
            yield batch
