"""How much this rank's batch counts in the global batch.

Ranks average their gradients, which gives the global batch's mean only while their batches have one size. The last
batch of an epoch may not divide evenly, so a set-up loader says here what this rank's part of it is worth, and
`fabric.backward` multiplies the loss by that.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import tree


class BatchShare:
    """This rank's share of the global batch that is being trained on."""

    def __init__(self) -> None:
        self.value: float | None = None
        """This rank's number of samples over the ranks' mean number, or None on all ranks while those are equal.

        It is 0 for a batch that holds only repeats, and so must count for nothing.
        """
        self.is_latest_batch = True
        """False once another pass, such as a validation, has come after the batch that `value` is for."""
        self.check_backward: Callable[[bool], None] | None = None
        """Set while the loop holds batches whose shares differ. Told whether a backward has `weight=`; may raise."""
        self.is_in_loss = False
        """True during `fabric.backward`. In a bare `loss.backward()`, only the parameters' gradients get the share."""
        self.own_normalizer: Tensor | None = None
        """During `fabric.backward`, what this rank has divided its loss by, if the ranks have not agreed on that."""
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []

    def listen(self, method: Callable[[], None]) -> None:
        """Call a bound method after each change of `value`, for as long as its object lives."""
        self._listeners = [*(listener for listener in self._listeners if listener()), weakref.WeakMethod(method)]

    def set(self, value: float | None) -> None:
        """Called by a loader when it yields a batch, and with None when the loop is done with that batch."""
        if value != self.value:
            self.value = value
            for listener in self._listeners:
                if (method := listener()) is not None:
                    method()

    def is_from_repeats(self, data: Any) -> bool:
        """Whether `data` was computed from a batch of repeats, and is not the result of a validation since then."""
        if self.value != 0:
            return False
        return self.is_latest_batch or any(getattr(leaf, "requires_grad", False) for _, leaf in tree.leaves(data))

    def sum_gradient(self, gradient: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
        """The backward pass of a collective: the sum of the ranks' gradients, each weighted as that rank's loss is.

        Where this rank's gradients have yet to get a factor of its own, they are given it for the sum alone.
        """
        factor = self.own_normalizer if self.is_in_loss else self.value
        is_part_of_loss = torch.is_grad_enabled() and not self.is_in_loss  # as the inner pass of a gradient penalty is
        if factor is None or is_part_of_loss:
            return sum_over_ranks(gradient)
        total = sum_over_ranks(gradient * factor)
        return total / factor if self.is_in_loss or factor else total
