"""Keeping replicas equal in a loop that adds random noise to its final gradients.

In a loop over a set-up loader each rank draws its own numbers, and so would step on other gradients. The ranks find out
at their first step whether the loop draws anything between backward and the step. If so, all steps use the gradients of
rank 0, which has added the noise once, as one process would.
"""

from collections.abc import Sequence

from fabric._step.grad_state import GradState, Phase
from fabric.strategies import Strategy


class GradientNoise:
    """What is known of one Fabric's loop."""

    def __init__(self, strategy: Strategy) -> None:
        self._comm, self._generators = strategy.mesh.gradient_comm, strategy.rank_random.generators
        is_replicated = self._comm.size > 1 and not strategy.shards_model
        self._is_added: bool | None = None if is_replicated else False
        """None until the first step."""
        self._after_pass: tuple[int, int] | None = None

    def _random_state(self) -> tuple[int, int]:
        return self._generators.get().with_count(0).checksum()  # which a block under `shared_rng` leaves as it is

    def after_pass(self) -> None:
        """Called at the end of each backward pass."""
        if self._is_added is None:
            self._after_pass = self._random_state()

    def before_step(self, states: Sequence[GradState]) -> None:
        """Called on all ranks before an optimizer uses the gradients of these states."""
        if self._is_added is False:
            return
        states = [state for state in states if state.phase is Phase.FINAL and not state.gave_local_gradients]
        if not states or any(state.grad_sync.in_join for state in states):
            return
        with self._comm.call("optimizer.step"):
            if self._is_added is None:
                has_drawn = self._after_pass not in (None, self._random_state())
                self._is_added = not self._comm.any("optimizer.step", not has_drawn)
            if self._is_added:
                grads = [p.grad for state in states for p in state.parameters if p.grad is not None]
                self._comm.broadcast_coalesced(grad for grad in grads if not grad.is_sparse)
