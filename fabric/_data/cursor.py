"""A loader's place in its data, and where that makes the next pass begin."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Cursor:
    """Where a pass is to begin."""

    epoch: int
    position: int = 0
    state: Callable[[], dict[str, Any]] = dict
    """Gives what the source needs, beside the position, to go on from here."""

    def start(self) -> "Cursor":
        """Where a new pass would begin."""
        return self


@dataclass(kw_only=True)
class Pass(Cursor):
    """How far a pass has come."""

    origin: Cursor
    in_loop: bool
    """Whether a `for` loop began it, rather than `next`."""
    after_peek: bool
    backwards: int
    """The number of backward passes before it."""
    taken: int = 0
    live: bool = True
    trained: bool = False
    """Whether a backward pass ran during it. Known once it is no longer live."""
    following: int | None = None
    """The next epoch, if the user named it during this pass."""

    def is_lone_peek(self) -> bool:
        """Whether it only looked at one batch. Its iterator may still be held, but not by a loop."""
        return self.taken == 1 and not self.after_peek and not (self.in_loop if self.live else self.trained)

    def start(self) -> Cursor:
        return self.origin if self.is_lone_peek() and self.following in (None, self.epoch) else self.after()

    def after(self) -> Cursor:
        """The beginning of the next epoch."""
        return Cursor(self.epoch + 1 if self.following is None else self.following)

    def interrupted(self, outer: Cursor) -> bool:
        """Whether this pass, now over, was a peek or an evaluation in the middle of a loop over the same loader."""
        if not (isinstance(outer, Pass) and outer.live) or self.trained:
            return False
        return outer.in_loop and (self.taken == 1 or outer.backwards < self.backwards)
