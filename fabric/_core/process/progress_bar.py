"""A progress bar on the terminal, for a call that has taken two seconds.

The call opens `showing`, and each of its long loops goes through `track`, which does nothing outside such a block.
"""

import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 2.0
_BAR_STEPS = 1000


class _Call:
    """The bars of one call. An outermost loop has a bar, and a loop inside it divides the share of its current item."""

    def __init__(self) -> None:
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._label = ""
        self._share: tuple[float, float] | None = None
        """Where the innermost loop's current item begins on the bar, and its width. The whole bar has width 1."""
        self._bar: Any = None
        self._stack = ExitStack()

    def track(self, label: str, items: Collection[T], size: Callable[[T], int]) -> Iterator[T]:
        outer, sizes = self._share, [max(size(item), 1) for item in items]
        position, width = outer or (0.0, 1.0)
        unit = width / max(sum(sizes), 1)
        if outer is None:
            self._label = label
        try:
            for item, item_size in zip(items, sizes, strict=True):
                self._draw(position)
                self._share = position, unit * item_size
                yield item
                position += unit * item_size
            if self._bar is not None:
                self._draw(position)
        finally:
            self._share = outer
            if outer is None:
                self.end_bar()

    def _draw(self, position: float) -> None:
        if time.monotonic() < self._quiet_until:
            return
        if self._bar is None:
            import click

            bar = click.progressbar(length=_BAR_STEPS, label=self._label, show_eta=False, file=sys.stderr)
            self._bar = self._stack.enter_context(bar)
        self._bar.update(max(round(position * _BAR_STEPS) - self._bar.pos, 0))

    def end_bar(self) -> None:
        self._bar = None
        self._stack.close()


_call: ContextVar[_Call | None] = ContextVar("fabric's progress bar", default=None)


@contextmanager
def showing(rank: int = 0) -> Iterator[None]:
    """The block of one call. It shows bars on rank 0, if stderr is a terminal."""
    if rank != 0 or _call.get() is not None or not getattr(sys.stderr, "isatty", bool)():
        yield
        return
    token = _call.set(call := _Call())
    try:
        yield
    finally:
        _call.reset(token)
        call.end_bar()


def track(label: str, items: Collection[T], size: Callable[[T], int] = lambda _: 1) -> Iterable[T]:
    """The items. Each moves the bar in proportion to its `size` once the loop is done with it."""
    call = _call.get()
    return items if call is None else call.track(label, items, size)
