"""What loaders read from the gradient engine, to tell a training loop from a peek or an evaluation."""

from typing import Protocol


class Engine(Protocol):
    """The part of the gradient engine that loaders read."""

    backwards: int
    optimizer_steps: int

    def has_optimizer(self) -> bool:
        """Whether an optimizer has been set up."""

    def has_model_in_training(self) -> bool:
        """Whether a set-up model that an optimizer trains is in training mode."""


class Training:
    """What the loaders of one Fabric know about training: two counts, and which pass yielded the latest batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.latest: StepsTaken | None = None
        """The record of the pass to which an optimizer step would now belong."""
        self._was_resumed = False

    def note_resume(self) -> None:
        """Note that a checkpoint with an optimizer has been loaded."""
        self._was_resumed = True

    def is_expected(self) -> bool:
        """Whether a loop that begins now, with gradients enabled, is likely to train.

        Until the first optimizer step, the model's mode says little: a pretrained one is often trained in eval mode.
        """
        if self.engine.optimizer_steps or self._was_resumed:
            return self.engine.has_model_in_training()
        return self.engine.has_optimizer()


class StepsTaken:
    """Whether optimizer steps were taken on one pass.

    A step belongs to the pass that yielded the latest batch, and to any that yields batches both before and after it.
    So a peek that is kept in a variable gets none of the steps of a loop over another loader.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._engine = training.engine
        self._any = False
        self._steps_at_batch: int | None = None
        self._interrupted: StepsTaken | None = None
        """The pass that had yielded the latest batch when this one began."""

    def any(self) -> bool:
        """Whether at least one step belongs to this pass."""
        return self._any or self.follows_last_batch()

    def follows_last_batch(self) -> bool:
        """Whether a step was taken after its last batch, and no other pass has yielded one since."""
        return self._training.latest is self and self._steps_at_batch != self._engine.optimizer_steps

    def note_batch(self) -> None:
        """Called when the pass yields a batch."""
        steps, latest = self._engine.optimizer_steps, self._training.latest
        if latest is not self:
            if latest is not None:
                latest._any = latest.any()
            if self._steps_at_batch is None:
                self._interrupted = latest
            self._training.latest = self
        if self._steps_at_batch is not None and self._steps_at_batch != steps:
            self._any = True
        self._steps_at_batch = steps

    def close(self) -> None:
        """Called when the pass ends. If it was not trained on, the next step belongs to the one it interrupted."""
        self._any = self.any()
        interrupted, self._interrupted = self._interrupted, None
        self._steps_at_batch = None
        if self._training.latest is self:
            is_in_hand = interrupted is not None and interrupted._steps_at_batch is not None and not self._any
            self._training.latest = interrupted if is_in_hand else None
