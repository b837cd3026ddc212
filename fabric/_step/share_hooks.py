"""Weighting a bare `loss.backward()` by this rank's share of a batch that the ranks divide unevenly.

`fabric.backward` multiplies the loss. A bare pass never shows fabric its loss, so for the length of such a batch each
parameter has a hook that multiplies its gradient instead.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fabric._core.batch_share import BatchShare
from fabric.errors import UsageError


class ShareHooks:
    """Those of one Fabric's parameters."""

    def __init__(self, share: BatchShare) -> None:
        self._share = share
        self._handles: list[RemovableHandle] = []

    def add(self, parameters: Iterable[Tensor]) -> None:
        """Hook the trained ones among these parameters."""
        if not self._handles:
            self._handles = [p.register_hook(self._weighted) for p in parameters if p.requires_grad]

    def remove(self) -> None:
        """Undo `add`."""
        while self._handles:
            self._handles.pop().remove()

    def require_added(self) -> None:
        """Called in a bare pass, which must not count an unequal batch as an equal one."""
        if self._share.value is not None and not self._handles:
            raise UsageError(
                "The ranks' parts of this batch differ in size, and loss.backward() has not weighted them. "
                "Call fabric.backward(loss) throughout the loop."
            )

    def _weighted(self, gradient: Tensor | None) -> Tensor | None:
        share = self._share
        return gradient if gradient is None or share.value is None or share.is_in_loss else gradient * share.value
