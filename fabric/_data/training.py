"""What the loaders of one Fabric can observe of training."""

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
    """Tells a loader whether backward passes have run, and whether some iterator has been feeding them.

    Time is counted in backward passes.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._was_resumed = False
        self._last_trained_batch = -1

    @property
    def backwards(self) -> int:
        """How many backward passes have run."""
        return self._engine.backwards

    def note_resume(self) -> None:
        """Note that a checkpoint with an optimizer has been loaded."""
        self._was_resumed = True

    def is_expected(self) -> bool:
        """Whether a loop that begins now, with gradients enabled, is likely to train.

        Until the first optimizer step, the model's mode says little: a pretrained one is often trained in eval mode.
        """
        engine = self._engine
        if engine.optimizer_steps or self._was_resumed:
            return engine.has_model_in_training()
        return engine.has_optimizer()

    def record_trained_batch(self, yielded_at: int) -> None:
        """Note that an iterator is asked for more, and that a backward has run since its last batch."""
        self._last_trained_batch = max(self._last_trained_batch, yielded_at)

    def has_loop_run_since(self, time: int) -> bool:
        """Whether, since then, an iterator has yielded a batch, waited for a backward, and yielded another."""
        return self._last_trained_batch >= time
