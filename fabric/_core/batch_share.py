"""How much this rank's batch counts in the global batch.

Ranks average their gradients, which gives the global batch's mean only while their batches have one size. The last
batch of an epoch may not divide evenly, so a set-up loader says here what this rank's part of it is worth, and
`fabric.backward` multiplies the loss by that.
"""

from collections.abc import Callable

from torch import Tensor


class BatchShare:
    """This rank's share of the global batch that is being trained on."""

    def __init__(self) -> None:
        self.value: float | None = None
        """This rank's number of samples over the ranks' mean number, or None on all ranks while those are equal.

        It is 0 for a batch that holds only repeats, and so must count for nothing.
        """
        self.on_change: Callable[[], None] | None = None
        self.check_backward: Callable[[bool], None] | None = None
        """Set while the loop holds batches whose shares differ. Told whether a backward has `weight=`; may raise."""
        self.deferred_factor: Callable[[], float | Tensor | None] = lambda: None
        """During a backward pass, a factor of this rank's alone that the parameters' gradients get, but not the loss.

        After a bare `loss.backward()`, that is `value`.
        """

    def set(self, value: float | None) -> None:
        """Called by a loader when it yields a batch, and with None when the loop is done with that batch."""
        if value != self.value:
            self.value = value
            if self.on_change is not None:
                self.on_change()

    def sum_gradient(self, gradient: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        """The backward pass of a collective: the sum of the ranks' gradients, each weighted as that rank's loss is."""
        factor = self.deferred_factor()
        if factor is None:
            return sum_over_ranks(gradient)
        total = sum_over_ranks(gradient * factor)
        return total if self.value == 0 and not isinstance(factor, Tensor) else total / factor
