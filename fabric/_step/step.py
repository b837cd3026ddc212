"""The order of a step, in one place: weight, reduce across ranks, unscale once, clip, step."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core import shards
from fabric._launch import ending
from fabric._step import clip
from fabric._step.ledger import Ledger
from fabric._step.scale import LossScale, unscale
from fabric._step.wide import stepping_wide
from fabric.errors import ConfigError, NonFiniteError, UsageError
from fabric.strategies import Strategy
from fabric.strategies._spread import Spread

_MIXED = (
    "These gradients come from backward passes both with and without `weight`, which have no common mean. "
    "Give every fabric.backward() of a step a weight, or none."
)
_HOOKS = WeakIdKeyDictionary()
"""For each parameter, the Step that follows it and the handles of that Step's hooks."""


class Step:
    """Follows the gradients of one Fabric's modules and optimizers, and holds neither alive."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.scale = LossScale() if strategy.precision.scales_loss else None
        self.plain = self.scale is None and not strategy.accelerator.ends_steps
        """While true there is nothing to follow, and backward and step are torch's own."""
        self.backwards = 0
        self.optimizers = 0
        """How many were ever set up. Unlike the number that are alive, this is equal on all ranks."""
        self.spreads: weakref.WeakKeyDictionary[Spread, None] = weakref.WeakKeyDictionary()
        self.ledgers: weakref.WeakKeyDictionary[Ledger, None] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[Spread] = weakref.WeakSet()
        self._weighted = False
        self._reached: set[Spread] = set()
        self._inside = self._numbered = False
        self._norms: list[Callable[[bool], Tensor | None]] = []
        if strategy.root_device.type != "cpu":
            ending.at_end(partial(_check_norms, self._norms, wait=True))

    def add(self, spread: Spread) -> None:
        """Follow a set-up module."""
        for parameter in spread.module.parameters():
            if parameter in _HOOKS and _HOOKS[parameter][0]() is not self:  # an earlier Fabric has set it up
                for handle in _HOOKS.pop(parameter)[1]:
                    handle.remove()
        self.spreads[spread] = None
        self.strategy.accelerator.follow_seed(self.strategy.root_device)
        if spread.shared or not self.plain:
            self.follow()

    def is_pending(self, ledger: Ledger) -> bool:
        """Whether a backward pass may have reached an optimizer since its last step."""
        if not self.plain:
            return ledger.pending
        return self.backwards > ledger.stepped_at if self.backwards else ledger.changed_since_step()

    def follow(self) -> None:
        """Leave the plain path: from now on, note which modules each backward pass reaches."""
        if self.plain:
            for ledger in self.ledgers:
                ledger.pending = self.is_pending(ledger)
            self.plain = False
        for spread in set(self.spreads) - set(self._hooked):
            self._hooked.add(spread)
            hook = _hook(weakref.ref(self), weakref.ref(spread))
            for parameter in filter(Tensor.is_floating_point, spread.module.parameters()):
                trains = parameter.requires_grad  # a frozen one may be unfrozen later
                _, handles = _HOOKS.setdefault(parameter, (weakref.ref(self), []))
                handles.append(parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook))
                parameter.requires_grad_(trains)

    def backward(self, loss: Tensor, weight: Any, args: Any, kwargs: Any) -> None:
        """See `Fabric.backward`."""
        if (weight is not None or self.scale) and not self.ledgers:
            raise UsageError(
                "A weight, and fp16's loss scale, are taken out again by an optimizer's step, but no optimizer has "
                "been set up. Pass yours to fabric.setup() or fabric.setup_optimizers(), and use what that returns."
            )
        if weight is not None:
            weight = self.as_weight(weight)
            self.use_weights()
        spreads = list(self.spreads)
        for spread in spreads:
            spread.before_backward()
        trained = {spread for ledger in self.ledgers for spread in ledger.spreads if spread.forwarded}
        active = [spread for spread in spreads if spread.lockstep or (spread in trained and spread.will_reduce())]
        agreed = weight is None or bool(active)
        self._reached.clear()
        self._inside = True
        try:
            if any(spread.lockstep for spread in active):
                self._number()
            unit = self._prepare(weight, bool(active)) if self.scale or self._weighted else None
            if self.scale or unit is not None:
                factor: Any = self.scale.value if self.scale else 1.0
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
                if unit is not None:
                    factor = torch.where(unit > 0, weight / unit * factor, 0).to(loss.device, loss.dtype)
                loss = loss * factor
            loss.backward(*args, **kwargs)
            self._reached.update(spread for spread in active if spread.held_back())
            self._after_backward(weight, unit, agreed)
        except BaseException as error:
            self._end_call(error)
            raise
        self._end_call(None)

    def use_weights(self) -> None:
        """From now on, follow the sum of weights too."""
        if not self._weighted:
            self._weighted = True
            self.follow()

    def as_weight(self, weight: Any) -> Tensor:
        """A checked weight, on the device."""
        device = self.strategy.root_device
        dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        if isinstance(weight, Tensor) and weight.numel() == 1:
            if not weight.is_cpu:
                return weight.detach().reshape(()).to(device, dtype)
            weight = weight.item()
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"weight={weight!r} is not valid. Give the number of items that the loss is a mean of.")
        return torch.full((), float(weight), device=device, dtype=dtype)

    def _prepare(self, weight: Tensor | None, reduces: bool) -> Tensor | None:
        """Bring the gradients that exist to the scale and unit of the pass to come, and return that unit."""
        ledgers, unit = list(self.ledgers), weight
        for ledger in ledgers if self._weighted else ():
            kept = ledger.kept()
            if ledger.unit is not None and ledger.total is not None and kept is not None:
                kept = kept.to(ledger.unit.device)
                ledger.unit, ledger.total = ledger.unit * kept, ledger.total * kept
            if kept is None or (ledger.pending and (ledger.unit is None) != (weight is None) and not kept):
                ledger.unit = ledger.total = None
                ledger.pending = ledger.mixed = False
            if unit is not None and weight is not None and ledger.pending and ledger.unit is not None:
                unit = torch.maximum(unit, weight + ledger.unit)
        if unit is not None and reduces:  # gradients can be averaged only in a unit that all ranks share
            self._number()
            unit = self._mean(unit)
        for ledger in ledgers:
            ledger.rescale(self.scale.value if self.scale else 1.0, unit)
        return unit

    def _mean(self, value: Tensor) -> Tensor:
        value = value.clone()
        self.strategy.gradient_comm.transport.average(value)
        return value

    def reach(self, spread: Spread) -> None:
        """Called by autograd for each gradient of a module."""
        if spread in self._reached:
            return
        if not self._inside:
            if self.scale:
                raise UsageError(
                    f"loss.backward() skips the loss scale that precision={self.strategy.precision.precision!r} needs. "
                    "Call fabric.backward(loss)."
                )
            if not self._reached:  # queued twice over, so as to come after the callback that DDP queues last
                queue = Variable._execution_engine.queue_callback
                queue(lambda: queue(self._after_bare_backward))
        self._reached.add(spread)
        if spread.will_reduce():
            self._number()

    def _number(self) -> None:
        if not self._numbered:
            self._numbered = True
            self.strategy.gradient_comm.watch.call("backward")

    def _end_call(self, error: BaseException | None) -> None:
        self._reached.clear()
        numbered, self._numbered, self._inside = self._numbered, False, False
        if numbered:
            self.strategy.gradient_comm.watch.__exit__(None, error, None)

    def _after_bare_backward(self) -> None:
        # Reentrant checkpointing runs passes inside the pass. DDP is then not done, and the outer one finishes it.
        inner = torch._C._current_autograd_node() is not None
        try:
            self.backwards += 1
            self._after_backward(None, None, not inner, bare=True)
        finally:
            self._end_call(None)

    def _after_backward(self, weight: Tensor | None, unit: Tensor | None, may_reduce: bool, bare: bool = False) -> None:
        reached = [spread for spread in self.spreads if spread in self._reached]  # in an order that all ranks share
        reduced = {spread for spread in reached if (may_reduce or not bare) and spread.after_backward(may_reduce)}
        mixed = False
        for ledger in self.ledgers:
            if own := self._reached.intersection(ledger.spreads):
                ledger.unreduced = (ledger.unreduced | own) - reduced
                if ledger.pending and (ledger.unit is None) != (weight is None):
                    ledger.mixed = mixed = True
                ledger.unit = unit
                ledger.total = weight if weight is None or ledger.total is None else ledger.total + weight
                ledger.pending, ledger.final, ledger.judged = True, False, False
            if self._weighted:
                ledger.remember()
        if mixed and not bare:
            raise UsageError(_MIXED)

    def finalise(self, ledger: Ledger) -> None:
        """Make `.grad` the gradient of the whole batch. Does nothing if it is."""
        if not ledger.pending:  # gradients set by hand, or stepped on twice
            ledger.unreduced.update(spread for spread in ledger.spreads if spread.shared)
            ledger.pending, ledger.final, ledger.unit, ledger.total = True, False, None, None
        if ledger.final:
            return
        if ledger.mixed:
            raise UsageError(_MIXED)
        comm = self.strategy.comm
        weighted = ledger.total is not None
        if ledger.unreduced or weighted:
            with self.strategy.gradient_comm.watch.call("optimizer.step"):
                if ledger.total is not None:
                    ledger.total = self._mean(ledger.total)
                    ledger.rescale(ledger.scale, ledger.total)
                for spread, parameters in ledger.spreads.items():
                    if spread in ledger.unreduced:
                        spread.reduce(parameters)
                ledger.unreduced.clear()
        if self.scale:
            ledger.widen()
            ledger.finite = not comm.any("optimizer.step", not unscale(ledger.parts(), ledger.scale))
            ledger.narrow()
            ledger.scale = 1.0
            if not ledger.judged:
                self.scale.record(ledger.number, ledger.finite, self.optimizers)
        ledger.final = ledger.judged = True
        if weighted:
            ledger.remember()

    def clip(
        self,
        ledger: Ledger,
        max_value: float | None,
        max_norm: float | None,
        order: float,
        error_if_nonfinite: bool | None,
    ) -> Tensor:
        """See `Fabric.clip_gradients`."""
        self.finalise(ledger)
        gradients = ledger.gradients().values()
        with torch.no_grad():
            norm = clip.total_norm(gradients, order, self.strategy.comm)
            if error_if_nonfinite:
                self.strategy.comm.transport.issue()
                _require_finite(norm)
            elif self.scale:
                ledger.finite = ledger.finite and bool(norm.isfinite())
            elif error_if_nonfinite is None:
                self._norms.append(self.strategy.accelerator.fetch(norm))
                self.check_norms(wait=False)
            clip.clip(gradients, norm, max_norm, max_value)
        ledger.narrow()
        return norm

    def check_norms(self, wait: bool) -> None:
        """Raise for an earlier norm that was not finite, if it has reached the host."""
        _check_norms(self._norms, wait)

    def take(self, ledger: Ledger, step: Callable[..., Any], closure: Callable[[], Any] | None, kwargs: Any) -> Any:
        """Take an optimizer's step, by calling its own `step`."""
        args: list[Any] = []
        loss = None
        if closure is not None:
            # The first evaluation comes before the step, which may be skipped, or see only this rank's parameters.
            loss = self._evaluate(ledger, closure)
            first = [loss]
            args.append(lambda: first.pop() if first else self._evaluate_again(ledger, closure))
        self.finalise(ledger)
        ledger.skipped = not ledger.finite

        def take() -> Any:
            if not ledger.wide:
                return step(*args, **kwargs)
            with stepping_wide(ledger.optimizer, ledger.wide):
                return step(*args, **kwargs)

        if not ledger.skipped:
            ledger.refresh_wide()
            loss = ledger.update.step(take)
        ledger.pending, ledger.finite, ledger.wide, ledger.stepped_at = False, True, {}, self.backwards
        for spread in ledger.spreads:
            spread.forwarded = False
        self.strategy.accelerator.end_step()
        return loss

    def _evaluate(self, ledger: Ledger, closure: Callable[[], Any]) -> Any:
        """All ranks get the same loss, so that an optimizer that branches on it, as LBFGS does, stays in step."""
        with torch.enable_grad():
            loss = closure()
        comm, own = self.strategy.gradient_comm, ledger.total
        self.finalise(ledger)
        if loss is None or comm.size == 1:
            return loss
        loss = shards.whole(torch.as_tensor(loss).detach()).clone()
        if own is not None and ledger.total is not None:
            loss = loss * torch.where(ledger.total > 0, own / ledger.total, 0).to(loss)
        return comm.all_reduce(loss)

    def _evaluate_again(self, ledger: Ledger, closure: Callable[[], Any]) -> Any:
        if self.scale:
            raise UsageError(
                f"{type(ledger.optimizer).__name__} evaluates its closure several times a step, so an overflow in "
                "fp16 could not skip it. Use precision='bf16-mixed' or '32-true'."
            )
        return self._evaluate(ledger, closure)


def _hook(step: "weakref.ref[Step]", spread: "weakref.ref[Spread]") -> Callable[[Tensor], None]:
    def hook(parameter: Tensor) -> None:
        if (live_spread := spread()) is not None and (live_step := step()) is not None:
            live_step.reach(live_spread)

    return hook


def _check_norms(norms: list[Callable[[bool], Tensor | None]], wait: bool) -> None:
    while norms and (norm := norms[0](wait)) is not None:
        norms.pop(0)
        if not math.isfinite(norm.item()):
            norms.clear()  # those that follow are no news
            _require_finite(norm)


def _require_finite(norm: Tensor) -> None:
    if not math.isfinite(value := norm.item()):
        raise NonFiniteError(
            f"The gradient norm is {value}. Look for the cause in the loss or the data, or pass "
            "error_if_nonfinite=False to clip_gradients and skip such steps yourself."
        )
