"""What the loaders of one Fabric know about training: which of their passes the optimizer's steps belong to."""

from dataclasses import dataclass
from typing import Protocol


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
class Progress:
    """How far one pass has come."""

    batches: int = 0
    steps_at_batch: int = 0
    """The number of optimizer steps when it yielded its last batch."""
    is_trained_on: bool = False


class Training:
    """Gives each optimizer step to the open pass that yielded the latest batch.

    So a peek that is kept in a variable gets none of the steps of a loop over another loader.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.was_resumed = False
        """True once a checkpoint with an optimizer has been loaded."""
        self._open: list[Progress] = []
        """The pass that yielded the latest batch comes last."""
        self._steps = engine.optimizer_steps

    def assign_steps(self) -> None:
        """Bring `is_trained_on` up to date."""
        if self._steps != self.engine.optimizer_steps and self._open:
            self._open[-1].is_trained_on = True
        self._steps = self.engine.optimizer_steps

    def note_batch(self, progress: Progress) -> None:
        """Called when a pass yields a batch."""
        self.assign_steps()
        if not self._open or self._open[-1] is not progress:
            self._open = [other for other in self._open if other is not progress] + [progress]
        progress.batches += 1
        progress.steps_at_batch = self._steps

    def note_end(self, progress: Progress) -> None:
        """Called when a pass is exhausted or closed. A step after a training loop belongs to no earlier peek."""
        self.assign_steps()
        self._open = [] if progress.is_trained_on else [other for other in self._open if other is not progress]
