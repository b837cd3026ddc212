"""An optimizer's step under a loss scale: no weight changes after an overflow, and fp16 parameters step in fp32.

There is no master copy of the weights. Their fp32 stand-ins exist only while the optimizer's code runs.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._core.tensors import shards, torch_private
from fabric._parallel.optimizers.step import optimizers_in, parameters_of, state_of
from fabric._setup.relink import replace_parameters
from fabric._step.fp16.overflows import any_overflow
from fabric._step.gradients.registry import OptimizerRecord
from fabric.errors import UsageError


class ScaledStep:
    """What one optimizer's `Stepper` does under a loss scale, and only there."""

    def __init__(self, record: OptimizerRecord) -> None:
        self._record = record
        self._keeps_state_elsewhere = len(optimizers_in(record.optimizer)) > 1
        """A wrapper such as Lookahead may go on updating a parameter that has been frozen."""
        self._reads_found_inf = _reads_found_inf(record.optimizer)
        self._has_updated: set[int] = set()
        """The ids of the parameters that the host knows the optimizer to have stepped."""

    def overflowed(self) -> Tensor | bool:
        """Whether the final gradients have overflowed."""
        return any_overflow(self._record.states) if self._record.states else False

    def decide(self) -> Tensor | bool:
        """Whether to skip the step: a tensor if the optimizer's kernels do that themselves, so that no host waits."""
        overflowed = self.overflowed()
        if self._can_skip_on_device():
            return overflowed
        if not overflowed:
            self._has_updated.update(id(p) for p in self._record.parameters if p.grad is not None)
        return bool(overflowed)

    def _can_skip_on_device(self) -> bool:
        optimizer = self._record.optimizer
        if not (self._record.step.may_skip_on_device and self._reads_found_inf):
            return False
        for group in optimizer.param_groups:
            stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not group.get("fused", True) or any(shards.to_local(parameter).is_cpu for parameter in stepped):
                return False
            # Fused SGD leaves a new momentum buffer uninitialized if it skips its step.
            if group.get("momentum") and not self._has_updated.issuperset(map(id, stepped)):
                return False
        return True

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The context of the optimizer's code. It updates fp32 copies, and the results are rounded back."""
        optimizer, state = self._record.optimizer, state_of(self._record.optimizer)
        in_fp16 = [parameter for parameter in self._record.parameters if parameter.dtype == torch.float16]
        if not in_fp16:
            yield
            return
        gradients = {p: grad for one in self._record.states for p, grad in one.gradients().items()}
        used = [p for p in in_fp16 if p.requires_grad or p in state or self._keeps_state_elsewhere]
        stand_ins = {parameter: _stand_in(parameter) for parameter in used}
        for parameter, stand_in in stand_ins.items():
            stand_in.grad = None if parameter.grad is None else gradients[parameter].float()
        with _standing_in(optimizer, stand_ins):
            yield
        with torch.no_grad():
            for parameter, stand_in in stand_ins.items():
                parameter.copy_(stand_in)

    @contextmanager
    def skipping_on_device(self, overflowed: Tensor) -> Iterator[None]:
        """Tell a fused optimizer of an overflow in the way that torch's GradScaler does."""
        optimizer: Any = self._record.optimizer
        optimizer.grad_scale, optimizer.found_inf = None, overflowed.float()
        try:
            yield
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    @contextmanager
    def loading(self) -> Iterator[None]:
        """torch casts loaded state to its parameter's dtype, so it must be shown fp32 ones."""
        in_fp16 = [p for p in parameters_of(self._record.optimizer) if p.dtype == torch.float16]
        stand_ins = {p: torch.empty(0, dtype=torch.float32, device=p.device) for p in in_fp16}
        with _standing_in(self._record.optimizer, stand_ins):
            yield

    def cannot_skip(self, what: str, other_way: str = "") -> UsageError:
        """The error for an optimizer whose step could not be skipped as a whole."""
        return UsageError(
            f"{type(self._record.optimizer).__name__}{what}, so an overflow in fp16 could not skip its step. "
            f"Use precision='bf16-mixed' or '32-true'{other_way}."
        )


def _reads_found_inf(optimizer: Optimizer) -> bool:
    """Whether all of the optimizer's `step` does nothing if its attribute `found_inf` is 1.

    torch's flag for that is also set by optimizers that take a `grad_scaler` argument instead, as apex's do. And a
    wrapper or a subclass shows the flag of a fused optimizer, though its own part of the step would still run.
    """
    if not torch_private.can_skip_step_on_device(optimizer) or len(optimizers_in(optimizer)) > 1:
        return False
    steps = [vars(kind)["step"] for kind in type(optimizer).__mro__ if kind is not Optimizer and "step" in vars(kind)]
    extends_another = len({inspect.unwrap(step) for step in steps}) != 1  # torch wraps an inherited one for profiling
    return not extends_another and "grad_scaler" not in inspect.signature(steps[0]).parameters


@contextmanager
def _standing_in(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor]) -> Iterator[None]:
    """The optimizer sees each stand-in in place of its parameter, and so keeps state in the stand-in's dtype."""
    replace_parameters(optimizer, stand_ins)
    try:
        yield
    finally:
        replace_parameters(optimizer, {stand_in: parameter for parameter, stand_in in stand_ins.items()})


def _stand_in(parameter: Tensor) -> Tensor:
    """An optimizer may tell its parameters apart by their class, or by attributes that the user has set."""
    values = parameter.detach().float()
    stand_in = nn.Parameter(values) if isinstance(parameter, nn.Parameter) else values.requires_grad_()
    vars(stand_in).update(vars(parameter) | vars(stand_in))
    return stand_in
