"""Where each iterator of a loader begins, and whose position a checkpoint holds.

A pass is one iterator's run over the data. It begins at its first `next`, and is open until it is exhausted or closed.

1. Each pass takes the next epoch, and its position is the loader's.
2. A pass that begins during a training loop over the same loader is a *side pass*. It has a shuffle of its own, and
   moves neither epoch nor position. So is an iterator that was created before the loop's first batch, as by `zip`.
3. A pass that took one batch and was not trained on is a *peek*. The next pass begins where it began, but not twice in
   a row, so that repeated peeks give different batches.

A `for` loop and a variable that holds an iterator look alike from here. So a training loop is an open pass that an
optimizer step has followed (`training.py`). Until then a later pass takes its place, and gives that back if the open
pass continues. Whatever this would get wrong is refused.

The order of a side pass depends only on the loop's position, and on how many side passes began there. So a resumed run
repeats it, and a side pass on one rank does not change the orders of later steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fabric._core.seeds import derive
from fabric._data.cursor import Cursor, Order
from fabric._data.training import StepsTaken, Training
from fabric.errors import UsageError

_TRAINS_ON_SIDE_PASS = (
    "This loop trains on a loader while an earlier iterator over it is still in use, so a checkpoint could not say "
    "where to resume. If you are done with the earlier iterator, delete it, or call loader.set_epoch() before this "
    "loop. If you need both, set up a second loader."
)
_SAVED_WRONG_POSITION = (
    "This loop made another pass over its loader before its first optimizer step, and was taken for a peek. The last "
    "save therefore has the position of that pass, and a resume from it would skip data. Set up a second loader for "
    "that pass."
)
_REPEATS_ORDER = (
    "Two iterators over this loader give the same samples, because the second was created when the first had taken one "
    "batch, and looked like a peek. Set up a second loader, or call iter(loader) before the first takes a batch."
)


@dataclass(kw_only=True, eq=False)
class Pass(Cursor):
    """One iterator, and how far it has come."""

    number: int
    """How many passes of the loader began before this one."""
    start: Cursor
    previous: Cursor | None
    """The loader's position when this pass began, to which a peek returns. None once it is closed."""
    follows_peek: bool
    steps: StepsTaken
    is_side: bool
    is_open: bool = True
    is_exhausted: bool = False
    batches: int = 0
    next_epoch: int | None = None
    """The epoch that the user chose with `set_epoch` while this pass was open."""
    companions_begun: int = 0

    # These describe what has happened since this pass's last batch.
    side_passes_begun: int = 0
    was_interrupted: bool = False
    epoch_was_set: bool = False
    was_saved: bool = False
    """Whether `state_dict` has returned its position. If so, that stays the loader's position after a `break`."""
    was_left_out_of_save: bool = False

    def is_peek(self) -> bool:
        """Whether it has only looked at one batch, as far as is known yet."""
        return self.batches == 1 and not self.is_exhausted and not self.steps.any()

    def is_undone(self) -> bool:
        """Whether the next pass should begin where this one did."""
        return self.is_peek() and not self.follows_peek and self.next_epoch in (None, self.epoch)

    def following_epoch(self) -> Cursor:
        """The beginning of the epoch after this pass."""
        return Cursor.start_of(self.epoch + 1 if self.next_epoch is None else self.next_epoch)


class PassTracker:
    """The passes of one loader. It reads no data: the loader calls `begin`, `advance`, `go_on` and `close`."""

    def __init__(self, training: Training, shuffles: bool, on_first_use: Callable[[], None]) -> None:
        """`shuffles` is False if all orders of this loader are known to be equal."""
        self.training = training
        self._shuffles = shuffles
        self._on_first_use = on_first_use
        self._current = Cursor.start_of(0)
        self._replaced: Pass | None = None
        """An open pass whose place later ones have taken. It gets that back if it continues before they train."""
        self._open_at_load: Cursor | None = None
        self._last_was_peek = False
        self._has_side_passes = False
        """Saved, so that a loop that makes side passes is not taken for a peek in its first step after a resume."""
        self.passes_begun = 0
        self.was_used = False
        """True once a pass was more than a peek, or a position after the very start was saved or loaded."""

    @property
    def cursor(self) -> Cursor:
        """The loader's epoch and position."""
        replaced = self._replaced
        if replaced is not None and replaced.batches > 1 and replaced.steps.any():
            self._current, self._replaced = replaced, None  # the later pass came between its first micro-batches
        return self._current

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values."""
        cursor = self.cursor
        if isinstance(cursor, Pass):
            cursor.was_saved = True
            self._note_use()
        replaced = self._replaced
        if replaced is not None and (replaced.order, replaced.position) != (cursor.order, cursor.position):
            replaced.was_left_out_of_save = True
        return cursor.state_dict() | ({"has_side_passes": True} if self._has_side_passes else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass begin at a saved position."""
        if isinstance(self._current, Pass):
            self._open_at_load = self._current
        self._current, self._replaced = Cursor.from_state_dict(state), None
        self._last_was_peek = False
        self._has_side_passes = state.get("history", state).get("has_side_passes", False)  # older saves nest it
        if state["epoch"] or state["position"]:
            self._note_use()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass that is no side pass. A loaded position in this epoch is kept."""
        current = self.cursor
        if isinstance(current, Pass) and current.is_open:
            current.next_epoch, current.epoch_was_set = epoch, True
        else:
            start = _next_start(current)
            self._current = start if start.epoch == epoch else Cursor.start_of(epoch)

    def begin(self, created_at: int) -> Pass:
        """Begin a pass. `created_at` is the value that `passes_begun` had when its iterator was created."""
        current = self.cursor
        if not (isinstance(current, Pass) and current.is_open):
            return self._new_pass(_next_start(current))
        if created_at <= current.number:
            return self._begin_companion(current)
        current.was_interrupted = True
        if not self._is_loop(current):
            self._last_was_peek = current.is_peek()
            return self._new_pass(_next_start(current))
        variant = derive(current.order.variant, current.position, current.side_passes_begun)
        current.side_passes_begun += 1
        return self._new_pass(Cursor(current.epoch, Order(current.epoch, variant)), is_side=True)

    def _is_loop(self, run: Pass) -> bool:
        """Whether an open pass is in use. In a program with no optimizer, a second batch is the only sign of that."""
        if run.epoch_was_set:
            return False
        if self._has_side_passes and (run.start.position > 0 or run.batches > 1):
            return True
        return run.steps.any() or (run.batches > 1 and not self.training.engine.has_optimizer())

    def _begin_companion(self, loop: Pass) -> Pass:
        """Begin a side pass whose iterator existed before `loop` began. Its position is saved with that of `loop`."""
        index = loop.companions_begun
        loop.companions_begun += 1
        if index == len(loop.companions):
            variant = derive(loop.order.variant, "companion", index)
            loop.companions.append(Cursor(loop.epoch, Order(loop.order.epoch, variant)))
        run = loop.companions[index] = self._new_pass(loop.companions[index], is_side=True)
        return run

    def _new_pass(self, start: Cursor, is_side: bool = False) -> Pass:
        self.passes_begun += 1
        return Pass(
            start.epoch,
            start.order,
            start.position,
            start.source_state,
            list(start.companions),
            number=self.passes_begun - 1,
            start=start,
            previous=self._current,
            follows_peek=self._last_was_peek,
            steps=StepsTaken(self.training),
            is_side=is_side,
        )

    def advance(self, run: Pass, position: int) -> None:
        """Note that a pass is about to yield a batch, which takes it to `position`."""
        run.position = position
        run.batches += 1
        run.steps.note_batch()
        if run.is_side:
            return
        if run.batches == 1:
            current = self._current
            if isinstance(current, Pass) and current.is_open:
                self._replaced = current
            self._current, self._open_at_load = run, None
        self._has_side_passes |= run.was_interrupted
        run.side_passes_begun = 0
        run.was_interrupted = run.epoch_was_set = run.was_saved = run.was_left_out_of_save = False

    def go_on(self, run: Pass) -> None:
        """Note that a pass is asked for another batch. Raises if a checkpoint could not hold what the program does."""
        if run is self._open_at_load:  # a loop that loads a checkpoint and goes on keeps its place in the data
            self._current, self._open_at_load = run, None
        current = self._current
        if run is current:
            self._last_was_peek = False
            if not self.was_used:
                self._note_use()
            if self._replaced is not None and run.steps.any():
                self._replaced = None
        elif run is self._replaced and not (isinstance(current, Pass) and current.batches > 1 and current.steps.any()):
            self._current, self._replaced = run, None
            if run.was_left_out_of_save:
                raise UsageError(_SAVED_WRONG_POSITION)
        else:
            run.is_side = True  # if it was not one yet, it is an old peek that is read again
            self._check_side_pass(run)

    def _note_use(self) -> None:
        if not self.was_used:
            self.was_used = True
            self._on_first_use()

    def _check_side_pass(self, run: Pass) -> None:
        is_trained_on = run.steps.follows_last_batch()
        loop = self._current
        if isinstance(loop, Pass) and loop.is_open and run.number > loop.number:
            if self._shuffles and run.order == loop.order:
                raise UsageError(_REPEATS_ORDER)
            if run not in loop.companions:  # its position is not saved, so it must not last from one step to the next
                is_trained_on = run.steps.any()
        if is_trained_on:
            raise UsageError(_TRAINS_ON_SIDE_PASS)

    def close(self, run: Pass, exhausted: bool) -> bool:
        """End a pass. Returns whether it was undone, so that the loader is back at an earlier position."""
        previous, run.previous = run.previous, None
        run.is_open, run.is_exhausted = False, exhausted
        run.steps.close()
        if run is self._replaced:
            self._replaced = None
        if run.is_side or not (exhausted or run is self._current):
            return False

        self._last_was_peek = run.is_peek()
        if not run.is_peek():
            self._note_use()
        if run.steps.any():
            self._replaced = None
        if exhausted:
            self._current = run.following_epoch()
        elif run.is_peek() and self._replaced is not None and previous is self._replaced:
            self._current, self._replaced = self._replaced, None
            return True
        elif run.is_undone() and not run.was_saved and previous is not None:
            self._current = previous
            return True
        return False


def _next_start(cursor: Cursor) -> Cursor:
    """Where the pass after this position begins."""
    if not isinstance(cursor, Pass):
        return cursor
    return cursor.start if cursor.is_undone() else cursor.following_epoch()
