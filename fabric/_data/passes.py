"""Where each iterator of a loader begins, and whose position a checkpoint holds.

1. A pass takes the next epoch, and its position is the loader's.
2. A *peek*, a pass of one batch and no optimizer step, is undone: the next pass begins where it began. But not twice in
   a row, so that repeated peeks give different batches.
3. A *side pass*, which begins during a training loop over the same loader, has a shuffle of its own and moves nothing.

This file has the first two. `overlaps.py` has the third, and all else that follows from two iterators being open.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from fabric._data.reading.position import Position
from fabric._data.training import Pass, Training


class PassTracker:
    """The passes of one loader. It reads no data: the loader calls `begin`, `advance`, `go_on` and `close`."""

    def __init__(self, training: Training, on_use: Callable[[], None]) -> None:
        """`on_use` is called whenever the loader gets further than a peek, or a position in a pass is saved."""
        self.training = training
        self._on_use = on_use
        self._current: Pass | None = None
        """The open pass whose position is the loader's."""
        self._displaced: Pass | None = None
        """An open pass that was taken for a peek when a later one began. It is current again if it goes on."""
        self._open_at_load: Pass | None = None
        """The same for a pass that was open when a position was loaded."""

        # How things stand without the current pass. The two positions differ after a `break`.
        self._position = self._next_start = Position.start_of(0)
        self._last_was_peek = False

    def _current_pass(self) -> Pass | None:
        self.training.assign_steps()
        if self._current is None and self._displaced is not None and self._displaced.is_trained_on:
            self._current, self._displaced = self._displaced, None
        return self._current

    @property
    def position(self) -> Position:
        """The loader's epoch and position."""
        run = self._current_pass()
        return self._position if run is None else run.position

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values. The batch of a peek that has just been made is not consumed."""
        run = self._current_pass()
        if self._displaced is not None:
            self._displaced.is_spoilt = True
        if run is None:
            return self._position.state_dict()
        if run.batches == 1 and self.training.engine.has_optimizer() and not self.is_for_training(run):
            return run.start.state_dict()
        run.is_consumed = True
        self._on_use()
        return run.position.state_dict()

    def move_to(self, position: Position) -> None:
        """Make the next pass begin at a saved position. A loop that loads and goes on keeps its place in the data."""
        self._open_at_load = self._current_pass() or self._open_at_load
        self._current = self._displaced = None
        self._position = self._next_start = position
        self._last_was_peek = False
        if position.epoch or position.samples:
            self._on_use()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded position in this epoch is kept."""
        if (run := self._current_pass()) is not None:
            run.next_epoch, run.is_abandoned = epoch, True
        else:
            self._position = self._next_start = _in_epoch(self._next_start, epoch)

    def begin(self) -> Pass:
        """Note that a new iterator is asked for its first batch, and say where it begins."""
        if (earlier := self._current_pass()) is not None:
            from fabric._data import overlaps

            if overlaps.is_training_loop(earlier, self.training.engine):
                return overlaps.begin_side_pass(earlier)
            self._end(earlier, is_exhausted=False)
            self._displaced = earlier
            earlier.is_spoilt |= self._next_start.samples > 0
        start, self._open_at_load = self._next_start, None
        self._current = Pass(start, dataclasses.replace(start), follows_peek=self._last_was_peek)
        return self._current

    def advance(self, run: Pass, samples: int) -> None:
        """Note that a pass is about to yield a batch, which takes it to `samples`."""
        if run is self._current:
            # With batches on both sides of a step it is a training loop, even if another pass has got the step.
            run.is_trained_on |= run.batches > 0 and run.steps_at_batch != self.training.engine.optimizer_steps
            run.is_abandoned, run.side_passes = False, 0
            if run.batches == 1:
                self._on_use()
        run.position.samples = samples
        self.training.note_batch(run)

    def go_on(self, run: Pass) -> None:
        """Note that a pass is asked for another batch. Raises if a checkpoint could not hold what the program does."""
        run.is_consumed = True
        if run is self._current and not run.is_spoilt:
            return
        from fabric._data import overlaps

        if self._current_pass() is None and run in (self._displaced, self._open_at_load):
            self._current, self._displaced, self._open_at_load = run, None, None
        overlaps.check_can_go_on(run, self._current, self.training.engine)

    def is_for_training(self, run: Pass) -> bool:
        """Whether the batches of a pass may have gone into gradients."""
        engine = self.training.engine
        return run.is_trained_on or run.steps_at_batch != engine.optimizer_steps or engine.is_accumulating()

    def close(self, run: Pass, is_exhausted: bool) -> None:
        """Note that a pass is exhausted, or that its iterator is closed."""
        is_current = run is self._current_pass()
        self.training.note_end(run)
        if run is self._displaced or (is_current and run.is_trained_on):
            self._displaced = None
        if is_current:
            self._end(run, is_exhausted)
            if self._last_was_peek:  # it has displaced nothing after all
                self._current, self._displaced = self._displaced, None

    def _end(self, run: Pass, is_exhausted: bool) -> None:
        """Apply the first two rules to the current pass."""
        self._current = None
        self._last_was_peek = run.batches <= 1 and not (is_exhausted or run.is_trained_on)
        if self._last_was_peek and not (run.follows_peek and run.batches):
            self._next_start = run.start
            if run.is_consumed:
                self._position = run.position
            if run.next_epoch is not None:
                self._position = self._next_start = _in_epoch(run.start, run.next_epoch)
            return
        self._next_start = Position.start_of(run.position.epoch + 1 if run.next_epoch is None else run.next_epoch)
        self._position = self._next_start if is_exhausted else run.position
        if not self._last_was_peek:
            self._on_use()


def _in_epoch(position: Position, epoch: int) -> Position:
    return position if position.epoch == epoch else Position.start_of(epoch)
