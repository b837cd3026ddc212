"""What the gradients of a group of parameters hold between a backward pass and the step.

Every parameter is in exactly one `GradState`, however many models and optimizers have it. So its gradient is weighted,
reduced and unscaled once. A state goes through four phases:

    CLEAN --backward--> ACCUMULATING --the pass synchronises, or a clip or step comes--> FINAL --step--> STEPPED
                             ^--------------------------backward--------------------------'--------------'

The invariant is `.grad == S * scale / normalizer`, where `S` is this rank's sum of weight times gradient. Final
gradients have no scale, and their normalizer is the ranks' mean sum of weights. Scale, normalizer and weights are
device tensors, so nothing here waits for the device.
"""

import copy
import enum
from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fabric._core.tensors import shards, torch_private
from fabric._parallel.grad_sync import GradSync


class Phase(enum.Enum):
    """Where a group's gradients are in the step."""

    CLEAN = "no backward pass has reached them since they were cleared"
    ACCUMULATING = "they may be scaled, weighted or unreduced"
    FINAL = "they are the gradients of the whole batch"
    STEPPED = "an optimizer has stepped on them"


class GradState:
    """Parameters that are in the same set-up module and in the same optimizers, and so share their history."""

    def __init__(self, grad_sync: GradSync, parameters: list[Tensor]) -> None:
        self.grad_sync, self.parameters = grad_sync, parameters
        self.number = 0
        """Its place in the order of making, which is the same on all ranks."""
        self.optimizer_number: int | None = None
        """The last optimizer that was set up with these parameters."""
        self.companions: list[GradState] = []
        """The states of that optimizer's parameters that are in no module, which torch's `Join` cannot reduce."""
        self.reset()

    def reset(self) -> None:
        """Start again with no gradients."""
        self.phase = Phase.CLEAN
        self.is_reduced = True
        self.scale: Tensor | None = None
        """The loss scale that is in the gradients, or None if they are unscaled."""
        self.normalizer: Tensor | None = None
        """None while the gradients are unweighted."""
        self.weight_sum: Tensor | None = None
        """The sum of this rank's weights."""
        self.had_gradients = False
        """False if the passes that count for this state have reached none of its parameters."""
        self._unfinished_versions: list[int] | None = None
        self._weight_version: tuple[Tensor, int] | None = None

    def split_off(self, parameters: Collection[Tensor]) -> Self:
        """Move some of the parameters to a new state, which starts where this one is."""
        other = copy.copy(self)
        other.parameters = [parameter for parameter in self.parameters if parameter in parameters]
        self.parameters = [parameter for parameter in self.parameters if parameter not in parameters]
        self.note_versions()
        other.note_versions()
        return other

    @property
    def is_pending(self) -> bool:
        """Whether there are gradients that no optimizer has stepped on."""
        return self.phase in (Phase.ACCUMULATING, Phase.FINAL)

    @property
    def is_trained(self) -> bool:
        """Whether any of the parameters can get a gradient."""
        return any(parameter.requires_grad for parameter in self.parameters)

    @property
    def is_unfinished(self) -> bool:
        """Whether `.grad` differs from its final values, as it does after a pass under `no_backward_sync`."""
        is_local = not self.is_reduced and self.grad_sync.keeps_local_gradients
        return self.phase is Phase.ACCUMULATING and (is_local or self.scale is not None or self.normalizer is not None)

    def has_gradients(self) -> bool:
        """Whether any `.grad` is not None."""
        return any(parameter.grad is not None for parameter in self.parameters)

    def gradients(self) -> dict[Tensor, Tensor]:
        """Each gradient by its parameter."""
        return {parameter: grad for parameter in self.parameters if (grad := parameter.grad) is not None}

    def gradient_list(self) -> list[Tensor]:
        """The values of `gradients`, without the cost of hashing each parameter."""
        return [grad for parameter in self.parameters if (grad := parameter.grad) is not None]

    def local_values(self) -> list[Tensor]:
        """The gradient values that this rank holds, as plain tensors."""
        grads = self.gradient_list()
        if unreduced := self.grad_sync.unreduced_grads():
            grads += [grad for parameter in self.parameters for grad in unreduced.get(parameter, ())]
        return shards.all_to_local(grads)

    # Transitions

    def record_backward(self, weight: Tensor | None, normalizer: Tensor | None, is_reduced: bool | None) -> None:
        """A backward pass counts for these gradients. `is_reduced` is None if it has not touched them."""
        self.normalizer = normalizer
        self.weight_sum = weight if weight is None or self.weight_sum is None else self.weight_sum + weight
        if is_reduced is not None:
            self.is_reduced = is_reduced
        self.phase = Phase.ACCUMULATING

    def record_set_by_hand(self) -> None:
        """No pass has come since the last step, so the user has assigned the gradients. They may differ by rank."""
        self.reset()
        self.phase, self.is_reduced = Phase.ACCUMULATING, not self.grad_sync.is_distributed

    def record_step(self) -> None:
        """An optimizer has stepped on the gradients, or skipped its step."""
        self.phase = Phase.STEPPED

    def restore(
        self, scale: Tensor | None, normalizer: Tensor | None, weight_sum: Tensor | None, reduced: bool, final: bool
    ) -> None:
        """Go on from gradients that a checkpoint has put into `.grad`."""
        self.reset()
        self.scale, self.normalizer, self.weight_sum = scale, normalizer, weight_sum
        self.phase = Phase.FINAL if final else Phase.ACCUMULATING
        self.is_reduced = reduced or not self.grad_sync.is_distributed
        self.note_versions()

    def rescale(self, scale: Tensor | None, normalizer: Tensor | None) -> None:
        """Bring the gradients to another scale and, if they are weighted, to another normalizer."""
        factor: Any = None
        if scale is not self.scale:
            factor = (1 if scale is None else scale) / (1 if self.scale is None else self.scale)
        if normalizer is not None and self.normalizer is not None and normalizer is not self.normalizer:
            ratio = self.normalizer / normalizer
            is_fp64 = bool(self.parameters) and self.parameters[0].dtype == torch.float64
            factor = (ratio if factor is None else ratio * factor).to(torch.float64 if is_fp64 else torch.float32)
            self.normalizer = normalizer
        self.scale = scale
        if factor is not None:
            is_untouched = self._unfinished_versions is not None and not self.was_edited_too_early()
            self._multiply(factor)
            if is_untouched:
                self._unfinished_versions = self.versions()

    def undo_rescale(self, normalizer: Tensor | None) -> None:
        """Bring final gradients back from the factor of a pass that has turned out not to reach them."""
        self.rescale(None, normalizer)

    def _multiply(self, factor: Tensor) -> None:
        shards.scale_([value for value in self.local_values() if not value.requires_grad], factor)
        if not any(map(attrgetter("requires_grad"), self.gradient_list())):
            return
        for parameter, grad in self.gradients().items():
            if grad.requires_grad:  # after create_graph=True, what is derived from it must have the factor too
                with torch.enable_grad():
                    parameter.grad = (grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor).to(grad.dtype)

    # What must not happen while the gradients are unfinished

    def note_versions(self) -> None:
        """Called after a pass, so that the two methods below can answer."""
        self.had_gradients = self.has_gradients()
        self._unfinished_versions = self.versions() if self.is_unfinished else None
        self._weight_version = None
        if self.optimizer_number is None and self.had_gradients:
            parameter = next(parameter for parameter in self.parameters if parameter.grad is not None)
            self._weight_version = parameter, torch_private.version(parameter)

    def versions(self) -> list[int]:
        """A value that changes when a `.grad` is replaced or edited, except through `.data`."""
        grads = self.gradient_list()
        return [*map(id, grads), *torch_private.versions(grads)]

    def was_edited_too_early(self) -> bool:
        """Whether the user has changed gradients that were unfinished."""
        return self._unfinished_versions is not None and self.versions() not in ([], self._unfinished_versions)

    def was_stepped_by_unknown_optimizer(self) -> bool:
        """Whether an optimizer that was not set up has changed the weights since the last pass."""
        if self._weight_version is None or self.optimizer_number is not None or not self.is_pending:
            return False
        parameter, version = self._weight_version
        return torch_private.version(parameter) != version
