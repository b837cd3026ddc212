"""A `GradState` under a loss scale: whether its gradients have overflowed, and the special needs of fp16 ones.

fp16 is too narrow for small gradients. So those of fp16 parameters keep the loss scale until they are clipped or
stepped. From then on their true values are in fp32 copies, and `.grad` shows them rounded.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from typing_extensions import Self, override

from fabric._core.tensors import shards, torch_private
from fabric._step.fp16.loss_scale import unscale_
from fabric._step.gradients.grad_state import GradState, Phase


class ScaledState(GradState):
    """Every state of a Fabric that scales its loss."""

    @override
    def reset(self) -> None:
        super().reset()
        self.overflowed: Tensor | None = None
        """Whether final gradients hold NaN or infinity on any rank."""
        self.was_reported = True
        """True once the loss scale was told whether these gradients have overflowed."""
        self._fp32_copies: dict[Tensor, Tensor] = {}
        self._scaled_norms: dict[Tensor, Tensor] = {}
        """For final gradients that still hold the loss scale, the norm that backward left each with."""

    @override
    def split_off(self, parameters: Collection[Tensor]) -> Self:
        other = super().split_off(parameters)
        for state in (self, other):
            state._fp32_copies = {p: state._fp32_copies[p] for p in state.parameters if p in state._fp32_copies}
        return other

    @property
    def _keeps_scale(self) -> bool:
        """Whether some gradients are fp16 ones, and a set-up optimizer will see to them."""
        has_fp16 = any(p.dtype == torch.float16 and p.requires_grad for p in self.parameters)
        return has_fp16 and self.optimizer_number is not None

    @override
    def gradients(self) -> dict[Tensor, Tensor]:
        """In fp32 where there is such a copy."""
        return super().gradients() | self._fp32_copies

    @override
    def gradient_list(self) -> list[Tensor]:
        return list(self.gradients().values()) if self._fp32_copies else super().gradient_list()

    @override
    def record_backward(self, weight: Tensor | None, normalizer: Tensor | None, is_reduced: bool | None) -> None:
        super().record_backward(weight, normalizer, is_reduced)
        self.was_reported, self.overflowed, self._scaled_norms = False, None, {}

    @override
    def record_step(self) -> None:
        super().record_step()
        self._fp32_copies = {}

    @override
    def restore(
        self, scale: Tensor | None, normalizer: Tensor | None, weight_sum: Tensor | None, reduced: bool, final: bool
    ) -> None:
        super().restore(scale, normalizer, weight_sum, reduced, final)
        self.was_reported = False

    @override
    def _multiply(self, factor: Tensor) -> None:
        super()._multiply(factor)
        self.show_copies()
        self._fp32_copies, self._scaled_norms = {}, {}

    @override
    def undo_rescale(self, normalizer: Tensor | None) -> None:
        keeps_scale = self._keeps_scale and self.phase is Phase.FINAL
        self.rescale(self.scale if keeps_scale else None, normalizer)
        if keeps_scale:
            self._scaled_norms = self._norms()

    # Unscaling

    def check_overflow(self, device: torch.device) -> Tensor:
        """Unscale final gradients unless they must keep the scale. Returns whether this rank's have overflowed."""
        if not self._keeps_scale:
            return self.unscale(device)
        self._scaled_norms = self._norms()
        if not self._scaled_norms:
            return torch.zeros((), dtype=torch.bool, device=device)
        return ~shards.stack_scalars(list(self._scaled_norms.values()), device).isfinite().all()

    def unscale(self, device: torch.device) -> Tensor:
        """Take the loss scale out. Returns whether this rank's gradients have overflowed."""
        if any(grad.requires_grad for grad in super().gradient_list()):
            self.rescale(None, None)
        self._fp32_copies = {
            p: p.grad.detach().float() for p in self.parameters if p.dtype == torch.float16 and p.grad is not None
        }
        overflowed = unscale_(self.local_values(), self.scale, device)
        self.show_copies()
        if self.optimizer_number is None:
            self._fp32_copies = {}
        self.scale = None
        return overflowed

    # fp16 parameters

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

    @torch.no_grad()
    def follow_edits(self) -> None:
        """Renew the fp32 copies of the gradients that the user has changed."""
        self._fp32_copies = {p: copied for p, copied in self._fp32_copies.items() if p.grad is not None}
        for parameter, copied in self._fp32_copies.items():
            grad, copied = shards.to_local(parameter.grad), shards.to_local(copied)
            copied.copy_(torch.where((copied.half() == grad).all(), copied, grad))

    @torch.no_grad()
    def show_copies(self) -> None:
        """Show the values of the fp32 copies in `.grad`."""
        for parameter, copied in self._fp32_copies.items():
            shards.to_local(parameter.grad).copy_(shards.to_local(copied))
