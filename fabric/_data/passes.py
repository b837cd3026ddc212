"""Where each iterator of a loader begins, and whose position a checkpoint holds.

A pass is one iterator's run over the data, from its first `next` until it is exhausted or closed. The rules:

1. A pass takes the next epoch, and its position is the loader's.
2. A *peek*, a pass of one batch and no optimizer step, is undone: the next pass begins where it began. But not twice in
   a row, so that repeated peeks give different batches.
3. A *side pass*, which begins during a training loop over the same loader, has a shuffle of its own and moves nothing.

Before its first step, a loop looks like an iterator that was left in a variable. So a pass that begins then
displaces it, unless that is an evaluation under `torch.no_grad()` in mid-epoch. If the loop goes on, it gets its place
back, or is refused if harm was done.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fabric._core.process.seeds import derive
from fabric._data.reading.position import Order, Position
from fabric._data.training import Progress, Training
from fabric.errors import UsageError

_TRAINS_ON_SIDE_PASS = (
    "This loop trains on a loader while an earlier iterator over it is still in use, so a checkpoint could not say "
    "where to resume. If you are done with the earlier iterator, delete it, or call loader.set_epoch() before this "
    "loop. If you need both, set up a second loader."
)
_OVERLAPS = (
    "Two iterators over this loader are read in turns, as in zip(loader, loader), but a loader has one order and one "
    "position. Set up a second loader for one of them."
)
_WAS_MISTAKEN = (
    "This loop began another pass over its loader before its first optimizer step, and was taken for a peek. So that "
    "pass began in mid-epoch, or the last save has its position. Set up a second loader for that pass, or make it "
    "after the step."
)


@dataclass(eq=False, kw_only=True)
class Pass(Progress):
    """One iterator."""

    start: Position
    position: Position
    is_side: bool = False
    follows_peek: bool = False
    next_epoch: int | None = None
    """The epoch that the user has chosen with `set_epoch` while this pass was open."""
    is_abandoned: bool = False
    """True if that call came after its last batch. A later pass is then no side pass."""
    is_consumed: bool = False
    """True once it was asked for a second batch, or its position was saved. A `break` then keeps that position."""
    was_mistaken: bool = False
    """True if it cannot go on after it was displaced."""


class PassTracker:
    """The passes of one loader. It reads no data: the loader calls `begin`, `advance`, `go_on` and `close`."""

    def __init__(self, training: Training, on_use: Callable[[], None]) -> None:
        """`on_use` is called whenever the loader gets further than a peek, or a position in a pass is saved."""
        self.training = training
        self._on_use = on_use
        self._current: Pass | None = None
        """The open pass whose position is the loader's."""
        self._displaced: Pass | None = None
        self._open_at_load: Pass | None = None
        self._side_passes = 0
        """How many have begun since the current pass's last batch. A resumed run counts alike, and so repeats them."""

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
            self._displaced.was_mistaken = True
        if run is None:
            return self._position.state_dict()
        if run.batches == 1 and self.training.engine.has_optimizer() and not self.is_for_training(run):
            return run.start.state_dict()
        run.is_consumed = True
        self._on_use()
        return run.position.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass begin at a saved position. A loop that loads and goes on keeps its place in the data."""
        self._open_at_load = self._current_pass() or self._open_at_load
        self._current = self._displaced = None
        self._position = self._next_start = Position.from_state_dict(state)
        self._last_was_peek = False
        if state["epoch"] or state["position"]:
            self._on_use()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A loaded position in this epoch is kept."""
        if (run := self._current_pass()) is not None:
            run.next_epoch, run.is_abandoned = epoch, True
        else:
            self._position = self._next_start = _in_epoch(self._next_start, epoch)

    def begin(self) -> Pass:
        """Begin a pass."""
        earlier = self._current_pass()
        if earlier is not None and self._is_loop(earlier):
            epoch, order, samples = earlier.position.epoch, earlier.position.order, earlier.position.samples
            start = Position(epoch, Order(epoch, derive(order.variant, samples, self._side_passes)))
            self._side_passes += 1
            return Pass(start=start, position=dataclasses.replace(start), is_side=True)
        if earlier is not None:
            self._end(earlier, is_exhausted=False)
            self._displaced = earlier
            earlier.was_mistaken |= self._next_start.samples > 0
        start, self._open_at_load = self._next_start, None
        self._current = Pass(start=start, position=dataclasses.replace(start), follows_peek=self._last_was_peek)
        return self._current

    def _is_loop(self, run: Pass) -> bool:
        """Whether an open pass is in use. In a program with no optimizer, a second batch is the only sign of that."""
        if run.is_abandoned:
            return False
        if not self.training.engine.has_optimizer():
            return run.batches > 1
        is_in_mid_epoch = run.batches > 1 or run.start.samples > 0  # as in the first step after a resume
        return run.is_trained_on or (is_in_mid_epoch and not torch.is_grad_enabled())

    def advance(self, run: Pass, samples: int) -> None:
        """Note that a pass is about to yield a batch, which takes it to `samples`."""
        if run is self._current:
            # With batches on both sides of a step it is a training loop, even if another pass has got the step.
            run.is_trained_on |= run.batches > 0 and run.steps_at_batch != self.training.engine.optimizer_steps
            run.is_abandoned, self._side_passes = False, 0
            if run.batches == 1:
                self._on_use()
        run.position.samples = samples
        self.training.note_batch(run)

    def go_on(self, run: Pass) -> None:
        """Note that a pass is asked for another batch. Raises if a checkpoint could not hold what the program does."""
        run.is_consumed = True
        if run.is_side:
            if run.steps_at_batch != self.training.engine.optimizer_steps:
                raise UsageError(_TRAINS_ON_SIDE_PASS)
            return
        if run is not self._current and self._current_pass() is not run:
            if self._current is not None:
                raise UsageError(_OVERLAPS)
            if run in (self._displaced, self._open_at_load):
                self._current, self._displaced, self._open_at_load = run, None, None
            elif run.is_trained_on:  # an old peek may be read again after a loop, but moves nothing
                raise UsageError(_TRAINS_ON_SIDE_PASS)
        if run.was_mistaken and run is self._current:
            raise UsageError(_WAS_MISTAKEN)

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
