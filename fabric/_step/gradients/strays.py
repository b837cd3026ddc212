"""Refusing to train a parameter that fabric was never given, on a loss that it scales or weights.

The gradient of such a stray keeps the factor, since nothing takes it out again. That is harmless unless an optimizer
steps it: a perceptual loss, for one, may have parameters that nobody trains. So the first passes after a set-up are
searched for strays, and one whose values change is refused.
"""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core.tensors import graphs, torch_private
from fabric._parallel.grad_sync import GradSync
from fabric.errors import UsageError

_PASSES_TO_SEARCH = 16
"""Enough for a loop with several losses to have shown each."""


class Strays:
    """Those of one Fabric, since its last set-up."""

    def __init__(self) -> None:
        self._versions = WeakIdKeyDictionary()
        self._passes_to_search = _PASSES_TO_SEARCH

    def check(self, loss: Tensor, factor: str, grad_syncs: Iterable[GradSync]) -> None:
        """Called before each backward pass whose loss is multiplied by `factor`."""
        for stray, version in self._versions.items():
            if stray.requires_grad and torch_private.version(stray) != version:
                raise UsageError(
                    f"A parameter of shape {list(stray.shape)} is being trained, but it is in no set-up model or "
                    f"optimizer, so its gradient still holds {factor} from fabric.backward(). Pass its optimizer to "
                    "fabric.setup_optimizers(). If no optimizer trains it, call requires_grad_(False) on it."
                )
        if not self._passes_to_search:
            return
        self._passes_to_search -= 1
        followed = {tensor for grad_sync in grad_syncs for tensor in grad_sync.backward_inputs(grad_sync.parameters)}
        for leaf in graphs.leaves(loss):
            is_parameter = isinstance(leaf, nn.Parameter) or leaf.numel() == 1  # rather than an input
            if is_parameter and leaf not in followed:
                self._versions[leaf] = torch_private.version(leaf)
