"""The weights that `fabric.backward` is given, and the normalizers that turn weighted sums of gradients into means."""

import math
from collections.abc import Iterable
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fabric._step.grad_state import GradState
from fabric.errors import ConfigError, UsageError
from fabric.strategies import Strategy


def require_one_kind(states: Iterable[GradState]) -> None:
    """Raise if any of these gradients mix weighted and unweighted passes."""
    if any(state.mixes_weights for state in states):
        raise UsageError(
            "These gradients come from backward passes both with and without `weight`, which have no common mean. "
            "Give every fabric.backward() of a step a weight, or none."
        )


class Weights:
    """Arithmetic on weights, on the device and over the ranks that average their gradients."""

    def __init__(self, strategy: Strategy) -> None:
        self._comm, self._device = strategy.mesh.gradient_comm, strategy.root_device
        self._dtype = torch.float64 if strategy.accelerator.supports_float64 else torch.float32

    @cached_property
    def one(self) -> Tensor:
        """The normalizer of a plain sum. Gradients that have it already need no rescaling."""
        return self.checked(1)

    def checked(self, weight: Any) -> Tensor:
        """A weight that the user has given, on the device."""
        if isinstance(weight, Tensor) and weight.numel() == 1:
            if not weight.is_cpu:
                return weight.detach().reshape(()).to(self._device, self._dtype)
            weight = weight.item()
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"weight={weight!r} is not valid. Give the number of items that the loss is a mean of.")
        return torch.full((), float(weight), device=self._device, dtype=self._dtype)

    def normalizer(self, weight_sum: Tensor) -> Tensor:
        """The sum itself, or 1 if that is 0, where the gradients are zeros."""
        return torch.where(weight_sum > 0, weight_sum, 1)

    def common_normalizer(self, weight_sum: Tensor) -> Tensor:
        """The normalizer of the ranks' mean sum. All ranks call this."""
        return self.normalizer(self._average(weight_sum))

    def _average(self, value: Tensor) -> Tensor:
        value = value.clone()
        self._comm.average_(value)
        return value

    def forget_cleared(self, states: Iterable[GradState], next_is_weighted: bool) -> None:
        """Drop the sums of weights of the gradients that the user has cleared since the last pass.

        A state that the passes have missed has a sum of weights too, but no gradient that could show whether it was
        cleared. It goes by the other states of its optimizer.
        """
        concerned = [state for state in states if state.weight_sum is not None or state.is_pending]
        retained = {state: state.grads_retained(self._on_any_rank) for state in concerned}
        by_optimizer = {s.optimizer_number: flag for s, flag in retained.items() if flag is not None and s.is_pending}
        for state, flag in retained.items():
            if flag is None and state.optimizer_number is not None and state.had_no_gradients():
                flag = by_optimizer.get(state.optimizer_number)
            state.forget_if_cleared(flag, next_is_weighted)

    def _on_any_rank(self, flags: list[Tensor | None]) -> Tensor:
        device = self._device
        values = [torch.zeros((), device=device) if flag is None else flag.to(device).float() for flag in flags]
        return self._average(torch.stack(values)) > 0
