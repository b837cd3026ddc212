"""The loss scale that keeps fp16 gradients from underflowing. Its constants are those of torch's GradScaler."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

_GROW_AFTER = 2000


@dataclass
class LossScale:
    """Halves after an iteration with an overflow, and doubles after many without."""

    value: float = 2.0**16
    good_iterations: int = 0
    judged: list[int] = field(default_factory=list)
    """The optimizers whose gradients this iteration has seen."""
    overflowed: bool = False

    def record(self, optimizer: int, finite: bool, optimizers: int) -> None:
        """Note one optimizer's gradients. An iteration ends when all have been seen, or when one comes again."""
        if optimizer in self.judged:
            self._end_iteration()
        self.judged.append(optimizer)
        self.overflowed |= not finite
        if len(self.judged) >= optimizers:
            self._end_iteration()

    def _end_iteration(self) -> None:
        self.good_iterations = 0 if self.overflowed else self.good_iterations + 1
        if self.overflowed:
            self.value = max(self.value / 2, 2.0**-24)
        elif self.good_iterations == _GROW_AFTER:
            self.value, self.good_iterations = min(self.value * 2, 2.0**64), 0
        self.judged, self.overflowed = [], False


def unscale(gradients: list[Tensor], scale: float) -> bool:
    """Divide in place, and return whether all values are finite. This waits for the device."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    flags = []
    for (device, _), group in groups.items():
        flags.append(torch.zeros(1, device=device, dtype=torch.float32))
        torch._amp_foreach_non_finite_check_and_unscale_(group, flags[-1], torch.full_like(flags[-1], 1 / scale))
    return not any(flag.item() for flag in flags)
