"""Weighting a bare `loss.backward()` by this rank's share of a batch that the ranks divide unevenly.

`fabric.backward` multiplies the loss. A bare pass never shows fabric its loss, so for the length of such a batch each
parameter has a hook that multiplies its gradient instead. A loop that has only ever called `fabric.backward` gets none.
"""

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fabric._core.tensors.batch_share import BatchShare
from fabric._step.gradients.registry import Registry
from fabric.errors import UsageError


class ShareHooks:
    """Those of one Fabric's parameters."""

    def __init__(self, share: BatchShare, registry: Registry) -> None:
        self._share, self._registry = share, registry
        self._handles: list[RemovableHandle] = []
        self._has_seen_pass = self._has_seen_bare_pass = False
        share.listen(self.renew)

    def renew(self) -> None:
        """Called when the share or the parameters have changed."""
        while self._handles:
            self._handles.pop().remove()
        if self._share.value is not None and (self._has_seen_bare_pass or not self._has_seen_pass):
            parameters = [p for grad_sync in self._registry.grad_syncs for p in grad_sync.parameters if p.requires_grad]
            self._handles = [parameter.register_hook(self._weighted) for parameter in parameters]

    def note_pass(self, is_bare: bool) -> None:
        """Called in each backward pass. A bare one must not count an unequal batch as an equal one."""
        if is_bare and self._share.value is not None and not self._handles:
            raise UsageError(
                "The ranks' parts of this batch differ in size, and loss.backward() has not weighted them. "
                "Call fabric.backward(loss) throughout the loop."
            )
        self._has_seen_pass = True
        self._has_seen_bare_pass |= is_bare

    def _weighted(self, gradient: Tensor | None) -> Tensor | None:
        share = self._share
        return gradient if gradient is None or share.value is None or share.is_in_loss else gradient * share.value
