"""The weights that `fabric.backward` is given, and the normalizers that turn weighted sums of gradients into means.

A sum of weights ends with its gradients: at the `zero_grad` of a set-up optimizer or module, when they are all None, or
when they are zero after a step. Zeroing them by hand before a step would leave their weights in the sum. That is
refused, and shows in two small gradients, which are all that is read between the passes.
"""

import math
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import shards, torch_private
from fabric._step.gradients.backward_pass import UNWEIGHTED, BackwardPass, Weighting
from fabric._step.gradients.grad_state import GradState
from fabric._step.gradients.late_checks import LateChecks
from fabric._step.gradients.registry import Registry
from fabric._step.weighted.zero_weight import zero_gradients_without_weight
from fabric.errors import ConfigError, UsageError
from fabric.strategies import Strategy


class Weights:
    """Arithmetic on weights, on the device and over the ranks that average their gradients."""

    def __init__(self, strategy: Strategy, registry: Registry, late_checks: LateChecks) -> None:
        self._registry, self._late_checks = registry, late_checks
        self._comm, self._share, self._device = (
            strategy.mesh.gradient_comm,
            strategy.comm.batch_share,
            strategy.root_device,
        )
        self._dtype = torch.float64 if strategy.accelerator.supports_float64 else torch.float32
        self._scales_loss = strategy.precision.scales_loss
        self._samples: weakref.WeakKeyDictionary[GradState, tuple[list[Tensor], Tensor]] = weakref.WeakKeyDictionary()
        """Two parameters of each state, and whether the last pass left their gradients other than zero."""

    @cached_property
    def _one(self) -> Tensor:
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

    def for_pass(self, weight: Any) -> Tensor:
        """The weight of a pass, which is 0 for a batch of repeats."""
        if any(grad_sync.in_join for grad_sync in self._registry.grad_syncs):
            from fabric._step.ddp_stand_in import unsupported_in_join

            raise unsupported_in_join("backward(weight=...)")
        weight = self.checked(weight)
        return torch.zeros_like(weight) if self._share.value == 0 else weight

    def normalizer(self, weight_sum: Tensor) -> Tensor:
        """The sum itself, or 1 if that is 0, where the gradients are zeros."""
        return torch.where(weight_sum > 0, weight_sum, 1)

    def _common_normalizer(self, weight_sum: Tensor) -> Tensor:
        """The normalizer of the ranks' mean sum. All ranks call this."""
        mean = weight_sum.clone()
        self._comm.average_(mean)
        return self.normalizer(mean)

    def divide(self, state: GradState) -> None:
        """Make a state's gradients a weighted mean. All ranks call this."""
        assert state.weight_sum is not None
        state.rescale(state.scale, self._common_normalizer(state.weight_sum))

    # Around a pass

    def before_pass(self, weight: Tensor | None, states: Sequence[GradState], this_pass: BackwardPass) -> Weighting:
        """Choose what to divide a weighted loss by.

        Any value leads to the same final gradients, since each state is then divided by its own sum of weights. That
        division is saved for the newest state, which in most programs is the only one.
        """
        self.forget_cleared(states)
        if weight is None:
            return UNWEIGHTED
        weighting = partial(Weighting, weight, around=partial(zero_gradients_without_weight, weight=weight))
        modules = list(self._registry.grad_syncs)
        synchronises = all(module.sync_enabled for module in modules)
        if not synchronises and not self._scales_loss:
            return weighting(self._one)  # gradients add up as they would by hand

        # In fp16, a running mean keeps a large weight from overflowing.
        newest = next((state for state in states if state.number == self._registry.state_count), None)
        total = weight if newest is None or newest.weight_sum is None else newest.weight_sum + weight
        may_reduce = this_pass.always_communicates or any(m.has_run_forward and m.will_reduce() for m in modules)
        if this_pass.is_distributed and not (synchronises or may_reduce):
            self._share.own_normalizer = self.normalizer(total)
            return weighting(self._share.own_normalizer, is_agreed=False)
        this_pass.begin_call()
        return weighting(self._common_normalizer(total), is_mean_of=newest)

    def require_one_kind(self, states: Sequence[GradState], weighting: Weighting) -> None:
        """Raise if a pass has added weighted gradients to unweighted ones, or the reverse."""
        if any(state.is_pending and (state.normalizer is None) != (weighting.weight is None) for state in states):
            raise UsageError(
                "These gradients come from backward passes both with and without `weight`, which have no common mean. "
                "Give every fabric.backward() of a step a weight, or none."
            )

    def after_pass(self, states: Sequence[GradState]) -> None:
        """Called with the states that a pass counts for."""
        for state in states:
            self._samples.pop(state, None)
            if state.weight_sum is not None and (sample := _sample(state)):
                self._samples[state] = sample, _any_nonzero(state, sample)

    def forget_cleared(self, states: Sequence[GradState]) -> None:
        """Drop the weights of gradients that the loop has cleared without a call to fabric."""
        empty = [state for state in states if not state.has_gradients()]
        cleared_optimizers = {state.optimizer_number for state in empty if state.had_gradients}
        for state in empty:  # one that the passes have missed goes by the other states of its optimizer
            if not state.is_pending or state.optimizer_number in (None, *cleared_optimizers):
                state.reset()
        for state in states:
            if state.weight_sum is None or state in empty:
                continue
            if not state.is_pending:
                state.weight_sum = state.weight_sum * _any_nonzero(state, _sample(state)).to(self._device)
            elif state in self._samples:
                sample, was_nonzero = self._samples[state]
                self._late_checks.add(was_nonzero & ~_any_nonzero(state, sample).to(was_nonzero), _require_kept)


def _sample(state: GradState) -> list[Tensor]:
    """The smallest parameter with a gradient in each half of the model."""
    with_grad = [parameter for parameter in reversed(state.parameters) if parameter.grad is not None]
    halves = with_grad[: len(with_grad) // 2], with_grad[len(with_grad) // 2 :]
    return [min(half, key=Tensor.numel) for half in halves if half]


def _any_nonzero(state: GradState, sample: list[Tensor]) -> Tensor:
    unreduced = state.grad_sync.unreduced_grads()
    grads = [grad for parameter in sample for grad in (parameter.grad, *unreduced.get(parameter, ()))]
    values = [shards.to_local(grad).detach() for grad in grads if grad is not None]
    if not values:
        return torch.tensor(False)
    norms = torch_private.foreach_norm(values, 1)  # not `any`: across SPMD shards of floats, that crashes XLA's runtime
    return shards.stack_scalars(norms, norms[0].device).sum() != 0


def _require_kept(were_zeroed: Tensor) -> None:
    if were_zeroed:
        raise UsageError(
            "Gradients from backward(weight=...) were zeroed by hand before any step, so their weights would still "
            "count. Call zero_grad() of the set-up optimizer or model, or set the gradients to None."
        )
