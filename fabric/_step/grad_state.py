"""What the gradients of a group of parameters hold between a backward pass and the step.

Every parameter is in exactly one `GradState`, however many models and optimizers have it. So its gradient is weighted,
reduced and unscaled once. A state goes through four phases:

    CLEAN --backward--> ACCUMULATING --the pass synchronises, or a clip or step comes--> FINAL --step--> STEPPED
                             ^--------------------------backward--------------------------'--------------'

The invariant is `.grad == S * scale / normalizer`, where `S` is this rank's sum of weight times gradient. Final
gradients have no scale, and their normalizer is the ranks' mean sum of weights. Only fp16 gradients keep their scale
until they are clipped or stepped, since fp16 could not hold them without it. Scale, normalizer and weights are device
tensors: nothing here waits for the device in a steady step.
"""

import copy
import enum
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fabric._core import shards, torch_private
from fabric._parallel.grad_sync import GradSync
from fabric._step.scale import unscale_

Marks = list[tuple[int, int, dict[str, Any]]]


class Phase(enum.Enum):
    """Where a group's gradients are in the step."""

    CLEAN = "no backward pass has reached them since they were cleared"
    ACCUMULATING = "they may be scaled, weighted or unreduced"
    FINAL = "they are the gradients of the whole batch"
    STEPPED = "an optimizer has stepped on them"


def gradient_marks(parameters: Collection[Tensor]) -> Marks:
    """A value that changes when a `.grad` is replaced or edited, except through `.data`.

    A gradient is known by its `__dict__`, which the mark holds, so that no later one can have the same id. The id of
    the gradient itself is reused once it is freed, and a weak reference to it would make `swap_tensors` fail.
    """
    grads = [parameter.grad for parameter in parameters]
    return [(id(vars(grad)), torch_private.version(grad), vars(grad)) for grad in grads if grad is not None]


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
        self.gave_local_gradients = False
        """Whether `autograd.grad` or `torch.func` has given the loop this rank's own gradients since the last step."""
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
        self.mixes_weights = False
        """Whether the gradients come from passes both with and without a weight."""
        self.overflowed: Tensor | None = None
        """Under a loss scale, whether final gradients hold NaN or infinity on any rank."""
        self.scaler_updated = True
        """True once the loss scale was told whether these gradients have overflowed."""
        self.fp32_grads: dict[Tensor, Tensor] = {}
        """Unscaled copies of fp16 gradients, which fp16 may be unable to hold, from a clip to the step."""
        self._stepped_by: frozenset[int] = frozenset()
        self._marks: Marks = []
        self._sample_was_nonzero: Tensor | None = None
        self._scaled_norms: dict[Tensor, Tensor] = {}
        """For final gradients that still hold the loss scale, the norm that backward left each with."""
        self._weights_version: tuple[Tensor, int] | None = None

    def split_off(self, parameters: Collection[Tensor]) -> "GradState":
        """Move some of the parameters to a new state, which starts where this one is."""
        was_edited, other = self.was_edited(), copy.copy(self)
        other.parameters = [parameter for parameter in self.parameters if parameter in parameters]
        self.parameters = [parameter for parameter in self.parameters if parameter not in parameters]
        for state in (self, other):
            state.fp32_grads = {p: state.fp32_grads[p] for p in state.parameters if p in state.fp32_grads}
            state._marks = [] if was_edited else gradient_marks(state.parameters)
            state._scaled_norms = {p: state._scaled_norms[p] for p in state.parameters if p in state._scaled_norms}
            if state._sample_was_nonzero is not None:
                state._sample_was_nonzero = state._any_nonzero(state._sample())
        return other

    # Questions

    @property
    def is_pending(self) -> bool:
        """Whether there are gradients that no optimizer has stepped on."""
        return self.phase in (Phase.ACCUMULATING, Phase.FINAL)

    @property
    def is_trained(self) -> bool:
        """Whether any of the parameters can get a gradient."""
        return any(parameter.requires_grad for parameter in self.parameters)

    @property
    def keeps_scale(self) -> bool:
        """Whether some gradients are fp16 ones, which have too few bits to be unscaled in place."""
        return any(p.dtype == torch.float16 and p.requires_grad for p in self.parameters)

    def has_gradients(self) -> bool:
        """Whether any `.grad` is not None."""
        return any(parameter.grad is not None for parameter in self.parameters)

    def was_edited(self) -> bool:
        """Whether the user has changed a gradient since `observe` or a step."""
        return gradient_marks(self.parameters) != self._marks

    def are_set_by_hand(self, optimizer_number: int | None) -> bool:
        """Whether gradients that this optimizer is about to use come from no backward pass that was seen.

        In a clean state no pass has given any, so whatever `.grad` holds must have been assigned.
        """
        if self.phase is Phase.STEPPED:  # another optimizer may step on the same ones
            return optimizer_number in self._stepped_by or self.was_edited()
        return self.phase is Phase.CLEAN

    def gradients(self) -> dict[Tensor, Tensor]:
        """Each gradient by its parameter, in fp32 where there is such a copy."""
        if self.fp32_grads and self.was_edited():
            self._copy_to_fp32()
        return {p: p.grad for p in self.parameters if p.grad is not None} | self.fp32_grads

    def _local_values(self, parameters: Collection[Tensor] | None = None) -> list[Tensor]:
        """The gradient values that this rank holds, as plain tensors. By default those of all the parameters."""
        if parameters is None:
            parameters, grads = self.parameters, list(self.gradients().values())
        else:
            grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if unreduced := self.grad_sync.unreduced_grads():
            grads += [grad for parameter in parameters for grad in unreduced.get(parameter, ())]
        return [shards.to_local(grad) for grad in grads]

    def _sample(self) -> list[Tensor]:
        """The smallest parameter with a gradient in each half of the model."""
        with_grad = [parameter for parameter in reversed(self.parameters) if parameter.grad is not None]
        halves = with_grad[: len(with_grad) // 2], with_grad[len(with_grad) // 2 :]
        return [min(half, key=Tensor.numel) for half in halves if half]

    def _any_nonzero(self, parameters: list[Tensor]) -> Tensor | None:
        if not (values := self._local_values(parameters)):
            return None
        # Not `any`: across SPMD shards of floats, that crashes XLA's CPU runtime.
        norms = torch_private.foreach_norm([value.detach() for value in values], 1)
        return shards.stack_scalars(norms, norms[0].device).sum() != 0

    def was_stepped_too_early(self) -> bool:
        """Whether an optimizer that was not set up has changed the weights while the gradients were not final."""
        if self.phase is not Phase.ACCUMULATING or self._weights_version is None or self.optimizer_number is not None:
            return False
        parameter, version = self._weights_version
        return torch_private.version(parameter) != version

    # Transitions

    def observe(self) -> None:
        """Note how the gradients stand, so that the user's changes to them can be told later."""
        self._marks = gradient_marks(self.parameters)
        if self.weight_sum is not None:
            self._sample_was_nonzero = self._any_nonzero(self._sample())
        if self.optimizer_number is None:
            trained = (p for p in self.parameters if p.grad is not None)
            self._weights_version = next(((p, torch_private.version(p)) for p in trained), None)

    def grads_retained(self, on_any_rank: Callable[[list[Tensor | None]], Tensor]) -> Tensor | None:
        """Whether the user has kept weighted gradients rather than zeroed them, or None if there are none.

        All values are read only after a step or an edit. Between untouched micro-batches two small gradients are, which
        is enough to see `.grad.data.zero_()`. One rank's shards may well be zero or empty, so for those `on_any_rank`
        combines the flags of all ranks.
        """
        is_untouched = self.is_pending and self._sample_was_nonzero is not None and not self.was_edited()
        nonzero = self._any_nonzero(self._sample() if is_untouched else self.parameters)
        was_nonzero = self._sample_was_nonzero if is_untouched else None
        if self.grad_sync.backward_communicates and self.is_pending and self.weight_sum is not None:
            nonzero_anywhere, was_nonzero_anywhere = on_any_rank([nonzero, was_nonzero])
            nonzero = None if nonzero is None else nonzero_anywhere
            was_nonzero = None if was_nonzero is None else was_nonzero_anywhere
        return nonzero if nonzero is None or was_nonzero is None else nonzero | ~was_nonzero

    def had_no_gradients(self) -> bool:
        """Whether it counts weights of passes that reached its model, but none of its own parameters."""
        return self.phase is Phase.ACCUMULATING and not self._marks

    def forget_if_cleared(self, retained: Tensor | None, next_is_weighted: bool) -> None:
        """Before a backward pass, drop the weights of gradients that have been cleared."""
        changes_kind = self.is_pending and (self.normalizer is not None) != next_is_weighted
        if retained is None or (changes_kind and not retained):  # only a change of kind waits for the device
            self.reset()
        elif self.weight_sum is not None:
            self.weight_sum = self.weight_sum * retained.to(self.weight_sum.device)

    def rescale(self, scale: Tensor | None, normalizer: Tensor | None) -> None:
        """Bring the gradients to another scale and, if they are weighted, to another normalizer."""
        factor: Any = None
        if scale is not self.scale:
            factor = (1 if scale is None else scale) / (1 if self.scale is None else self.scale)
        if normalizer is not None and self.normalizer is not None and normalizer is not self.normalizer:
            ratio = self.normalizer / normalizer
            factor = (ratio if factor is None else ratio * factor).to(self._factor_dtype())
            self.normalizer = normalizer
        self.scale = scale
        if factor is None or not (values := self._local_values()):
            return
        was_edited = self.was_edited()
        self._multiply(values, factor)
        self.copy_back_to_fp16()
        self.fp32_grads, self._scaled_norms = {}, {}
        self._marks = [] if was_edited else gradient_marks(self.parameters)

    def _factor_dtype(self) -> torch.dtype:
        return torch.float64 if self.parameters and self.parameters[0].dtype == torch.float64 else torch.float32

    def _multiply(self, values: list[Tensor], factor: Tensor) -> None:
        with_graph = [p for p in self.parameters if p.grad is not None and p.grad.requires_grad]
        if not with_graph:
            shards.scale_(values, factor)
            return
        with torch.enable_grad():  # after create_graph=True, what is derived from them must have the factor too
            products = {parameter: parameter.grad * factor for parameter in with_graph}  # type: ignore[operator]
        shards.scale_([value for value in values if not value.requires_grad], factor)
        for parameter, product in products.items():
            parameter.grad = product

    def record_backward(self, weight: Tensor | None, normalizer: Tensor | None, is_reduced: bool | None) -> None:
        """A backward pass counts for these gradients. `is_reduced` is None if it has not touched them."""
        if self.is_pending and (self.normalizer is None) != (weight is None):
            self.mixes_weights = True
        self.normalizer = normalizer
        self.weight_sum = weight if weight is None or self.weight_sum is None else self.weight_sum + weight
        if is_reduced is not None:
            self.is_reduced = is_reduced
        self.phase, self.scaler_updated, self.overflowed, self._scaled_norms = Phase.ACCUMULATING, False, None, {}

    def record_local_gradients(self) -> None:
        """The loop has taken gradients that no reduction sees, and may add them to `.grad`."""
        if not self.gave_local_gradients and self.phase is Phase.FINAL:
            self._marks = gradient_marks(self.parameters)
        self.gave_local_gradients = True

    def record_set_by_hand(self) -> None:
        """The user has assigned the gradients, or steps on them a second time. They may differ by rank."""
        scale = None if self.was_edited() else self.scale
        self.reset()
        self.phase, self.scale, self.is_reduced = Phase.ACCUMULATING, scale, not self.grad_sync.is_distributed
        self._marks = gradient_marks(self.parameters)

    def check_overflow(self, device: torch.device) -> Tensor:
        """Unscale final gradients unless they must keep the scale. Returns whether this rank's have overflowed."""
        if not self.keeps_scale or self.optimizer_number is None:
            overflowed = self.unscale(device)
            self.fp32_grads = {}
            return overflowed
        self._scaled_norms = self._norms()
        if not self._scaled_norms:
            return torch.zeros((), dtype=torch.bool, device=device)
        return ~shards.stack_scalars(list(self._scaled_norms.values()), device).isfinite().all()

    def _norms(self) -> dict[Tensor, Tensor]:
        values = {p: shards.to_local(p.grad).detach() for p in self.parameters if p.grad is not None}
        in_fp16 = {p: value for p, value in values.items() if value.dtype == torch.float16 and value.numel()}
        norms = torch_private.foreach_norm(list(in_fp16.values()), 1, torch.float32) if in_fp16 else []
        others = {p: value.abs().sum().float() for p, value in values.items() if value.dtype != torch.float16}
        return dict(zip(in_fp16, norms, strict=True)) | others

    def changed_while_scaled(self, device: torch.device) -> Tensor | None:
        """Whether a final gradient that holds the loss scale was changed, other than to zero. None if there are none.

        Values are compared, since a change through `.data` shows in nothing else.
        """
        before, self._scaled_norms = self._scaled_norms, {}
        now = {p: norm for p, norm in self._norms().items() if p in before} if before else {}
        if not now:
            return None
        old, new = (shards.stack_scalars([norms[p] for p in now], device) for norms in (before, now))
        return ((new != old) & (new != 0)).any() & old.isfinite().all()

    def unscale(self, device: torch.device) -> Tensor:
        """Take the loss scale out. Returns whether this rank's gradients have overflowed."""
        if any(p.grad is not None and p.grad.requires_grad for p in self.parameters):
            self.rescale(None, None)
        if self.keeps_scale:
            self._copy_to_fp32()
        overflowed = unscale_(self._local_values(), self.scale, device)
        self.copy_back_to_fp16()
        self.scale = None
        return overflowed

    def record_final(self) -> None:
        """The gradients have been divided by their weights, reduced and, under a loss scale, checked for overflow."""
        self.phase, self.is_reduced = Phase.FINAL, True
        if self.weight_sum is not None or self.gave_local_gradients:
            self.observe()

    def record_overflow(self, overflowed: Tensor) -> None:
        """Something computed from the final gradients, such as their norm, may have overflowed."""
        self.overflowed = overflowed if self.overflowed is None else self.overflowed | overflowed

    def record_step(self, optimizer_number: int) -> None:
        """An optimizer has stepped on the gradients, or skipped its step."""
        earlier = self._stepped_by if self.phase is Phase.STEPPED else frozenset()
        self.phase, self._stepped_by, self.fp32_grads = Phase.STEPPED, earlier | {optimizer_number}, {}
        self.gave_local_gradients = False
        self._marks = gradient_marks(self.parameters)

    def restore(
        self, scale: Tensor | None, normalizer: Tensor | None, weight_sum: Tensor | None, reduced: bool, final: bool
    ) -> None:
        """Go on from gradients that a checkpoint has put into `.grad`."""
        self.reset()
        self.scale, self.normalizer, self.weight_sum = scale, normalizer, weight_sum
        self.phase, self.scaler_updated = Phase.FINAL if final else Phase.ACCUMULATING, False
        self.is_reduced = reduced or not self.grad_sync.is_distributed
        self.observe()

    # fp16 parameters

    def _copy_to_fp32(self) -> None:
        in_fp16 = [parameter for parameter in self.parameters if parameter.dtype == torch.float16]
        self.fp32_grads = {p: p.grad.detach().float() for p in in_fp16 if p.grad is not None}
        self._marks = gradient_marks(self.parameters)

    @torch.no_grad()
    def follow_edits_through_data(self) -> None:
        """Renew the fp32 copies of gradients that were changed through `.data`, which only their values show."""
        if not self.fp32_grads or self.was_edited():
            return
        for parameter, copied in self.fp32_grads.items():
            grad, copied = shards.to_local(parameter.grad), shards.to_local(copied)
            if not grad.is_sparse:
                copied.copy_(torch.where((copied.half() == grad).all(), copied, grad))

    @torch.no_grad()
    def copy_back_to_fp16(self) -> None:
        """Show the values of the fp32 copies in `.grad`."""
        for parameter, copied in self.fp32_grads.items():
            shards.to_local(parameter.grad).copy_(shards.to_local(copied))
        if self.fp32_grads:
            self._marks = gradient_marks(self.parameters)
