"""The loss scale that keeps fp16 gradients from underflowing.

Its constants are those of torch's GradScaler. Like that one it lives on the device, so the host never waits for it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private

_GROW_AFTER = 2000
_SMALLEST, _INITIAL, _LARGEST = 2.0**-24, 2.0**16, 2.0**64


class LossScale:
    """Halves after an iteration with an overflow, and doubles after many without."""

    value: Tensor
    """It is replaced, never changed in place, so gradients can remember the scale that they have."""
    _good_iterations: Tensor
    _overflowed: Tensor
    _seen: list[int]
    """The optimizers whose gradients this iteration has seen."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.load_state_dict({"value": _INITIAL, "good_iterations": 0, "judged": [], "overflowed": False})

    def record(self, optimizer: int, overflowed: Tensor, optimizers: int) -> None:
        """Note one optimizer's gradients. An iteration ends when all have been seen, or when one comes again."""
        if optimizer in self._seen:
            self._end_iteration()
        self._seen.append(optimizer)
        self.record_overflow(overflowed)
        if len(self._seen) >= optimizers:
            self._end_iteration()

    def record_overflow(self, overflowed: Tensor) -> None:
        """Note gradients that count for the iteration under way, but do not end it."""
        self._overflowed = self._overflowed | overflowed

    def record_discarded(self, overflowed: Tensor) -> None:
        """Note gradients that the loop has cleared with no step, as it may on seeing that they have overflowed."""
        self.value = torch.where(overflowed, self.value / 2, self.value).clamp(min=_SMALLEST)
        self._good_iterations = torch.where(overflowed, 0, self._good_iterations)

    def _end_iteration(self) -> None:
        good_iterations = torch.where(self._overflowed, 0, self._good_iterations + 1)
        grows = good_iterations == _GROW_AFTER
        value = torch.where(self._overflowed, self.value / 2, torch.where(grows, self.value * 2, self.value))
        self.value = value.clamp(_SMALLEST, _LARGEST)
        self._good_iterations = torch.where(grows, 0, good_iterations)
        self._seen, self._overflowed = [], torch.zeros_like(self._overflowed)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, under the keys of the checkpoint format."""
        return {
            "value": self.value.item(),
            "good_iterations": self._good_iterations.item(),
            "judged": list(self._seen),
            "overflowed": self._overflowed.item(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`."""
        self.value = torch.full((), state["value"], dtype=torch.float32, device=self._device)
        self._good_iterations = torch.full((), state["good_iterations"], device=self._device)
        self._overflowed = torch.full((), bool(state["overflowed"]), device=self._device)
        self._seen = list(state["judged"])


@torch.no_grad()
def unscale_(gradients: Iterable[Tensor], scale: Tensor | None, device: torch.device) -> Tensor:
    """Divide plain tensors by `scale` in place. Returns, on `device`, whether any value is NaN or infinite."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
        if real.numel():
            groups.setdefault((real.device, real.dtype), []).append(real)
    inverse = torch.ones((), dtype=torch.float32, device=device) if scale is None else scale.reciprocal()
    overflowed = torch.zeros((), dtype=torch.bool, device=device)
    for (its_device, dtype), group in groups.items():
        if dtype == torch.bfloat16:  # which the fused kernel does not take on every device
            shards.scale_(group, inverse)
            found = ~torch.stack(torch_private.foreach_norm(group, torch.inf)).isfinite().all()
        else:
            found = torch.zeros((), dtype=torch.float32, device=its_device)
            torch_private.foreach_unscale_and_check_(group, found, inverse.to(its_device))
        overflowed = overflowed | found.to(device, torch.bool)
    return overflowed
