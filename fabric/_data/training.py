"""The record of a pass, and which of the open passes of a Fabric's loaders the optimizer's steps belong to."""

from dataclasses import dataclass
from typing import Protocol

from fabric._data.reading.position import Position


class Engine(Protocol):
    """The part of the gradient engine that loaders read."""

    backwards: int
    optimizer_steps: int

    def has_optimizer(self) -> bool:
        """Whether an optimizer has been set up."""

    def has_model_in_training(self) -> bool:
        """Whether a set-up model that an optimizer trains is in training mode."""

    def is_accumulating(self) -> bool:
        """Whether a set-up optimizer has gradients that it has not stepped on."""


@dataclass(eq=False)
class Pass:
    """One iterator's run over the data, from its first `next` until it is exhausted or closed."""

    start: Position
    position: Position
    is_side: bool = False
    follows_peek: bool = False
    batches: int = 0
    steps_at_batch: int = 0
    """The number of optimizer steps when it yielded its last batch."""
    is_trained_on: bool = False
    is_consumed: bool = False
    """True once it was asked for a second batch, or its position was saved. A `break` then keeps that position."""
    next_epoch: int | None = None
    """The epoch that the user has chosen with `set_epoch` while this pass was open."""
    is_abandoned: bool = False
    """True if that call came after its last batch. A later pass is then no side pass."""
    side_passes: int = 0
    """How many have begun since its last batch. A resumed run counts alike, and so repeats their shuffles."""
    is_spoilt: bool = False
    """True if, while it was displaced, a save had the other pass's position, or that pass began in mid-epoch."""


class Training:
    """Gives each optimizer step to the open pass that yielded the latest batch.

    So a peek that is kept in a variable gets none of the steps of a loop over another loader.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.was_resumed = False
        """True once a checkpoint with an optimizer has been loaded."""
        self._open: list[Pass] = []
        """The pass that yielded the latest batch comes last."""
        self._steps = engine.optimizer_steps

    def assign_steps(self) -> None:
        """Bring `is_trained_on` up to date."""
        if self._steps != self.engine.optimizer_steps and self._open:
            self._open[-1].is_trained_on = True
        self._steps = self.engine.optimizer_steps

    def note_batch(self, run: Pass) -> None:
        """Called when a pass yields a batch."""
        self.assign_steps()
        if not self._open or self._open[-1] is not run:
            self._open = [other for other in self._open if other is not run] + [run]
        run.batches += 1
        run.steps_at_batch = self._steps

    def note_end(self, run: Pass) -> None:
        """Called when a pass is exhausted or closed. A step after a training loop belongs to no earlier peek."""
        self.assign_steps()
        self._open = [] if run.is_trained_on else [other for other in self._open if other is not run]
