"""Where each iterator of a loader begins, and whose position a checkpoint holds.

A pass is one iterator's run over the data. It begins at its first `next`, and is open until it is exhausted or closed.
`for batch in loader` and `next(iter(loader))` look the same from inside a loader, so passes are told apart only by what
can be observed: when they were created, how many batches they took, and whether a backward ran in the meantime.

- A *main pass* is an epoch. It begins where the previous main pass says, and its position is the one that is saved.
- A *peek* took one batch and was not trained on. It is undone, so the next pass begins where the peek began.
- A *side pass* runs while a main pass is in use. It has a shuffle of its own, and moves neither position nor epoch.

An open pass may have been abandoned in a variable. So a new pass is a side pass from the start only if there is
evidence that the open one is a loop: it alternates with training, or earlier loops had side passes at this point.
Otherwise it begins as if the open one had been closed, and becomes a side pass once that one continues. Conversely, a
side pass that is trained on, while the main pass stands still, becomes the main pass.

Invariants:

- A loop with one pass at a time sees the epochs' own orders, one after another.
- The order of a side pass depends only on the main pass's position, and on how many side passes began at that position.
  So a resumed run repeats it, and a side pass on one rank does not change the orders of later steps.
"""

import gc
from dataclasses import asdict, dataclass
from typing import Any

from fabric._core.callsite import warn
from fabric._core.seeds import derive
from fabric._data.cursor import Cursor, Order
from fabric._data.training import Training

_REPEATED_ORDER = (
    "A second iterator over this loader began with the same samples as the first, because the first had taken only one "
    "batch and so looked like a peek. To give it other samples from the start, call iter(loader) before the first "
    "iterator's first batch, or set up a second loader."
)
_PEEK_HOLDS_POSITION = (
    "The saved position is that of an iterator that took one batch and is still open, although a later pass over the "
    "loader has run to its end. If that iterator was only a peek, delete it: write next(iter(loader))."
)
_SAVE_MISSED_POSITION = (
    "This iterator looked like a peek, since training went on with another one, so the last save has the position "
    "of a later pass over its loader. To resume it exactly, set up a second loader for those passes."
)
_PEEK_REPLACED_BATCH = (
    "An iterator took one batch and is still open, so this loop began as a side pass, and its first batch came from "
    "another shuffle. It continues in the epoch's own order. Delete that iterator: write next(iter(loader))."
)
_ABANDONED_PASS = (
    "An earlier iterator over this loader was still open, so this loop began as a side pass. It now counts as the next "
    "epoch, but has a shuffle of its own, and samplers and data sets stay in the old epoch until it ends. Delete the "
    "earlier iterator first, or call loader.set_epoch()."
)


@dataclass
class History:
    """What the program has been seen to do with a loader. It is saved, since a resumed run could not tell at once."""

    has_side_passes: bool = False
    has_side_pass_in_first_step: bool = False
    trains_on_side_passes: bool = False
    keeps_peek_open: bool = False


@dataclass(kw_only=True, eq=False)
class Pass(Cursor):
    """One iterator, and how far it has come."""

    number: int
    """How many passes of the loader began before this one."""
    start: Cursor
    previous: Cursor | None
    """The loader's position when this pass began. None once that can no longer matter."""
    follows_peek: bool
    backwards_at_start: int
    backwards_at_batch: int
    """How many backward passes had run when it yielded its last batch."""
    passes_begun: int
    """How many passes had begun when this one yielded its last batch."""
    batches: int = 0
    is_open: bool = True
    is_exhausted: bool = False
    was_trained_on: bool = False
    """Whether a backward ran while it was open. Set when it closes."""
    was_saved: bool = False
    """Whether `state_dict` has returned its position. If so, that stays the loader's position after a `break`."""
    is_side: bool = False
    next_epoch: int | None = None
    """The epoch that the user chose with `set_epoch` while this pass was open."""
    has_side_passes: bool = False
    """True once it has continued after another pass began, which shows that it is a loop, or if `History` says so."""
    companions_begun: int = 0

    # These describe what has happened since this pass's last batch.
    side_passes_begun: int = 0
    epoch_was_set: bool = False
    order_was_repeated: bool = False
    was_left_out_of_save: bool = False
    last_interruption: "Pass | None" = None
    """The last pass that began as a main pass, and gave the position back to this one when it closed."""

    def is_peek(self) -> bool:
        """Whether it only looked at one batch, as far as is known yet."""
        return self.batches == 1 and not self.is_exhausted and not self.was_trained_on

    def is_lone_peek(self) -> bool:
        """Whether the next pass should begin where this one did. A peek's iterator may still be open."""
        return self.is_peek() and not self.follows_peek and self.next_epoch in (None, self.epoch)

    def following_epoch(self) -> Cursor:
        """The beginning of the epoch after this pass."""
        return Cursor.start_of(self.epoch + 1 if self.next_epoch is None else self.next_epoch)


class PassTracker:
    """The passes of one loader. It reads no data: the loader reports to it through `begin`, `advance` and `close`."""

    def __init__(self, training: Training, *, shuffles: bool, can_reorder: bool) -> None:
        """Start at epoch 0.

        Args:
            training: Shared by all loaders of the Fabric.
            shuffles: False if all orders of this loader are known to be equal.
            can_reorder: Whether the source can read an order with `common_samples`.
        """
        self._training = training
        self._backwards = lambda: training.backwards
        self._shuffles = shuffles
        self._can_reorder = can_reorder
        self._current = Cursor.start_of(0)
        self._open: list[Pass] = []
        self._last_was_peek = False
        self._backwards_at_interruption = 0
        self._overtaken: tuple[Pass, Cursor] | None = None
        """An open pass that was not trained on yet when a whole later pass ran, and the position that this left."""
        self._warnings: set[str] = set()
        self._history = History()
        self.passes_begun = 0

    @property
    def cursor(self) -> Cursor:
        """The loader's epoch and position."""
        self._return_to_overtaken_pass()
        current = self._current
        if isinstance(current, Pass) and (outer := self._interrupted_pass(current)):
            return outer
        return current

    def _return_to_overtaken_pass(self) -> None:
        """A step may collect several batches before its first backward. That shows whose batches are trained on."""
        if self._overtaken is None:
            return
        run, position = self._overtaken
        if self._current is not position or not run.is_open or self._is_left_behind(run):
            self._overtaken = None
        elif self._is_trained_on(run):
            self._current, self._overtaken = run, None

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values. Warns if it may be that of a peek that was never closed."""
        cursor = self.cursor
        for run in self._open:
            run.was_left_out_of_save = run is not cursor and not run.is_side and self._is_left_behind(run)
        if isinstance(cursor, Pass) and cursor.is_open:
            cursor.was_saved = True
            interruption = cursor.last_interruption
            if cursor.batches == 1 and interruption is not None and interruption.batches > 1:
                self._warn_once(_PEEK_HOLDS_POSITION)
        state = cursor.state_dict()
        if self._history != History():
            state["history"] = asdict(self._history)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass begin at a saved position."""
        self._current = Cursor.from_state_dict(state)
        self._last_was_peek = False
        self._history = History(**state.get("history", {}))

    def is_at_beginning(self) -> bool:
        """Whether the next pass would be the loader's first, peeks aside."""
        start = _next_start(self._current)
        return start.epoch == 0 and start.position == 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next main pass. A loaded position in this epoch is kept."""
        current = self._current
        if isinstance(current, Pass) and current.is_open:
            for run in (current, self._interrupted_pass(current)):
                if run is not None:
                    run.next_epoch = epoch
                    run.epoch_was_set = True
                    run.last_interruption = None
        else:
            start = _next_start(current)
            self._current = start if start.epoch == epoch else Cursor.start_of(epoch)

    def begin(self, created_at: int) -> Pass:
        """Begin a pass. `created_at` is the value that `passes_begun` had when its iterator was created."""
        self._return_to_overtaken_pass()
        self._close_unreachable_pass()
        main = self._current
        if not (isinstance(main, Pass) and main.is_open):
            return self._new_pass(_next_start(main), main)
        if created_at <= main.number:
            return self._begin_companion(main)
        if self._is_loop(main):
            return self._begin_side_pass(main)

        interruption = main.last_interruption
        if interruption is None:
            run = self._new_pass(_next_start(main), main)
            run.follows_peek = main.is_peek()
            main.order_was_repeated = run.order == main.order
            return run
        start = _next_start(interruption)
        if interruption.batches > 1 and self._backwards() != self._backwards_at_interruption:
            # Training has gone on from one whole pass to the next without `main`, so that was abandoned.
            self._current = start
        return self._new_pass(start, self._current)

    def _close_unreachable_pass(self) -> None:
        """An iterator in a reference cycle would look like a loop on the ranks that have not collected it yet."""
        main = self._current
        if not (isinstance(main, Pass) and main.is_open and self._is_loop(main)):
            return
        if not self._history.has_side_passes and main.side_passes_begun == 0:  # collecting is too slow for each step
            gc.collect()

    def _is_loop(self, main: Pass) -> bool:
        """Whether an open pass is evidently in use, so that a pass that begins now is a side pass."""
        if main.epoch_was_set or self._is_left_behind(main):
            return False
        return main.has_side_passes or (main.batches > 1 and self._backwards() != main.backwards_at_start)

    def _is_left_behind(self, run: Pass) -> bool:
        """Whether an open pass has never alternated with training, and has stood still while another loop trained."""
        if run.has_side_passes or run.backwards_at_batch != run.backwards_at_start:
            return False
        return self._training.has_loop_run_since(run.backwards_at_batch)

    def _expects_side_passes(self, start: Cursor) -> bool:
        """Whether earlier passes show that one that begins here is a loop, with side passes from its first step on."""
        history = self._history
        if history.keeps_peek_open and not any(run.is_peek() and not run.is_side for run in self._open):
            return False  # it may be that peek
        return history.has_side_passes if start.position > 0 else history.has_side_pass_in_first_step

    def _begin_companion(self, main: Pass) -> Pass:
        """Begin a side pass whose iterator existed before `main` began. Its position is saved with that of `main`."""
        index = main.companions_begun
        main.companions_begun += 1
        if index == len(main.companions):
            variant = derive(main.order.variant, "companion", index)
            main.companions.append(Cursor(main.epoch, Order(main.order.epoch, variant)))
        run = self._new_pass(main.companions[index], None, is_side=True)
        main.companions[index] = run
        return run

    def _begin_side_pass(self, main: Pass) -> Pass:
        variant = derive(main.order.variant, main.position, main.side_passes_begun)
        main.side_passes_begun += 1
        # The epoch matters only if this pass turns out to be the next main pass.
        start = Cursor(main.following_epoch().epoch, Order(main.epoch, variant))
        return self._new_pass(start, main, is_side=True)

    def _new_pass(self, start: Cursor, previous: Cursor | None, is_side: bool = False) -> Pass:
        run = Pass(
            start.epoch,
            start.order,
            start.position,
            start.source_state,
            list(start.companions),
            number=self.passes_begun,
            start=start,
            previous=previous,
            follows_peek=self._last_was_peek,
            backwards_at_start=self._backwards(),
            backwards_at_batch=self._backwards(),
            passes_begun=self.passes_begun + 1,
            is_side=is_side,
            has_side_passes=self._expects_side_passes(start),
        )
        self.passes_begun += 1
        self._open.append(run)
        return run

    def advance(self, run: Pass, position: int) -> None:
        """Note that a pass is about to yield a batch, which takes it to `position`."""
        run.position = position
        run.batches += 1
        if run.backwards_at_batch != self._backwards():
            self._record_training(run)
        if not run.is_side and run.passes_begun != self.passes_begun:
            self._continue_after_other_passes(run)
        if not run.is_side:
            self._current = run
            self._last_was_peek = False
            run.epoch_was_set = False

    def _record_training(self, run: Pass) -> None:
        """A backward has run since the last batch of this pass."""
        self._training.record_trained_batch(run.backwards_at_batch)
        run.backwards_at_batch = self._backwards()
        earlier = run.previous
        if not run.is_side and isinstance(earlier, Pass) and earlier.is_open and earlier.is_peek():
            self._history.keeps_peek_open = True

    def promote_if_main(self, run: Pass) -> None:
        """Make a side pass the main pass, if the one during which it began has evidently been abandoned.

        It is called before a side pass reads another batch, since it may give that pass another order and position.
        """
        main = run.previous
        if not isinstance(main, Pass) or main is not self._current:
            return
        if main.is_open and (not self._is_trained_on(run) or self._history.trains_on_side_passes):
            return
        run.is_side = False
        run.passes_begun = self.passes_begun
        if main.is_peek() and run.batches == 1:
            # `main` was a peek. Taking its place puts this rank back in step with any that have not peeked.
            run.epoch, run.order, run.position = main.epoch, main.order, main.position
            run.source_state = main.source_state
            self._warn_once(_PEEK_REPLACED_BATCH)
        else:
            self._warn_once(_ABANDONED_PASS)

    def _continue_after_other_passes(self, run: Pass) -> None:
        """A pass continues, so it is a loop, and the passes that began since its last batch were side passes."""
        current = self._current
        if isinstance(current, Pass) and current is not run and current.batches > 1 and self._is_trained_on(current):
            if current.is_open and run.batches == 2:
                # It is the other way round: `run` was a peek, and is used again in the middle of a training loop.
                self._make_side_pass(run, current)
                return
            self._history.trains_on_side_passes = True
            if run.batches == 2:
                self._history.keeps_peek_open = False  # it was this pass that looked like one

        if run.was_left_out_of_save:
            self._warn_once(_SAVE_MISSED_POSITION)
        if run.order_was_repeated and self._shuffles:
            self._warn_once(_REPEATED_ORDER)
        for other in self._open:
            if other.number > run.number:
                self._make_side_pass(other, run)
        later_passes = self.passes_begun - run.number - 1
        if later_passes > run.companions_begun:
            run.has_side_passes = self._history.has_side_passes = True
            self._history.has_side_pass_in_first_step |= run.batches == 2 and run.start.position == 0
        run.passes_begun = self.passes_begun
        run.side_passes_begun = 0
        run.order_was_repeated = run.was_left_out_of_save = False
        run.last_interruption = None

    def _make_side_pass(self, run: Pass, main: Pass) -> None:
        """Make `run` a side pass for good. If it has been repeating the order of `main`, shuffle the rest anew."""
        run.is_side = True
        run.previous = None
        if self._can_reorder and run.order == main.order and not run.order.variant:
            run.order = Order(run.order.epoch, derive("reordered"), common_samples=run.position)

    def close(self, run: Pass, exhausted: bool) -> bool:
        """End a pass. Returns whether it was undone, so that the loader is back at an earlier position."""
        self._return_to_overtaken_pass()
        outer = self._interrupted_pass(run)
        previous = run.previous
        run.was_trained_on = self._is_trained_on(run)
        run.is_open = False
        run.is_exhausted = exhausted
        run.previous = None
        self._open.remove(run)
        if run.is_side or not (exhausted or run is self._current):
            return False

        self._last_was_peek = run.is_peek()
        if outer is not None:
            self._current = outer
            outer.last_interruption = run
            self._backwards_at_interruption = self._backwards()
            return True
        if exhausted:
            self._current = run.following_epoch()
            if isinstance(previous, Pass) and previous.batches > 1 and not self._is_trained_on(previous):
                self._overtaken = previous, self._current
        elif run.is_lone_peek() and not run.was_saved and previous is not None:
            self._current = previous
            return True
        return False

    def _interrupted_pass(self, run: Pass) -> Pass | None:
        """The open pass that keeps the position, if `run` looks like a peek or an evaluation in the middle of it."""
        outer = run.previous
        if not (isinstance(outer, Pass) and outer.is_open):
            return None
        if self._is_trained_on(run):
            return None
        if run.batches <= 1:
            return outer
        if outer.epoch_was_set or self._is_left_behind(outer):
            return None
        outer_was_trained_on = outer.backwards_at_start != run.backwards_at_start
        return outer if outer_was_trained_on else None

    def _is_trained_on(self, run: Pass) -> bool:
        return self._backwards() != run.backwards_at_start if run.is_open else run.was_trained_on

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)


def _next_start(cursor: Cursor) -> Cursor:
    """Where the main pass after this position begins."""
    if not isinstance(cursor, Pass):
        return cursor
    return cursor.start if cursor.is_lone_peek() else cursor.following_epoch()
