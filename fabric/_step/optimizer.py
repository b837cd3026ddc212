"""The set-up optimizer: an instance of the user's class that shares the original's `__dict__`.

`step` and `load_state_dict` are replaced in that dict, so the original is as safe to use as the new object.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fabric._step.ledger import Ledger
from fabric._step.step import Step
from fabric._step.wide import standing_in
from fabric.errors import UsageError


class FabricOptimizer:
    """Mixed into the user's optimizer class."""

    _fabric_ledger: Ledger

    @property
    def step_was_skipped(self) -> bool:
        """Whether an overflow in fp16 skipped the last step."""
        return self._fabric_ledger.skipped

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # unless the user's class has an attribute of that name
            return self._fabric_ledger.optimizer
        return getattr(self._fabric_ledger.optimizer, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._fabric_ledger.optimizer,)  # a pickle holds the original, and opens without fabric


def find_ledger(optimizer: Any) -> Ledger | None:
    """The ledger of a set-up optimizer, or of its original."""
    return getattr(optimizer, "__dict__", {}).get("_fabric_ledger")


def ledger_of(optimizer: Any, call: str) -> Ledger:
    """The ledger, for a call that needs one."""
    ledger = find_ledger(optimizer)
    if ledger is None:
        raise UsageError(
            f"{call} needs an optimizer that fabric.setup() returned, but got a {type(optimizer).__name__}."
        )
    return ledger


@functools.cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (FabricOptimizer, kind), {"__module__": kind.__module__})


def wrap(ledger: Ledger, steps: Step, assign: Callable[[Ledger], None], after_step: Callable[[], None] | None) -> Any:
    """Route the optimizer's step through `steps`. `assign` is told when it gains parameters."""
    optimizer, fields = ledger.optimizer, vars(ledger.optimizer)
    own_step, own_load = fields.setdefault("_fabric_own", (optimizer.step, optimizer.load_state_dict))

    @functools.wraps(own_step)
    def step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        fields["_opt_called"] = True  # or a scheduler would warn, after a skipped step, that it was stepped first
        if steps.plain:
            result = own_step(**kwargs) if closure is None else own_step(closure, **kwargs)
            ledger.stepped_at = steps.backwards
            if not steps.backwards:
                ledger.note_step()
        else:
            if ledger.known != sum(len(group["params"]) for group in optimizer.param_groups):
                assign(ledger)
                ledger.unreduced.update(spread for spread in ledger.spreads if spread.shared)
                ledger.final = False
            result = steps.take(ledger, own_step, closure, kwargs)
        if after_step is not None:
            after_step()
        return result

    def load_state_dict(state_dict: dict[str, Any]) -> None:
        # torch casts state to its parameter's dtype, so it must be shown fp32 ones.
        narrow = [p for p in ledger.update.parameters() if p.dtype == torch.float16 and steps.scale]
        with standing_in(optimizer, {p: torch.empty(0, dtype=torch.float32, device=p.device) for p in narrow}):
            own_load(state_dict)
        drop_foreign_state(ledger)

    def add_param_group(group: dict[str, Any]) -> None:
        type(optimizer).add_param_group(optimizer, group)
        assign(ledger)

    vars(step)["_wrapped_by_lr_sched"] = True
    fields.update(_fabric_ledger=ledger, step=step, load_state_dict=load_state_dict, add_param_group=add_param_group)
    kind: type = type(optimizer)
    wrapper: Any = object.__new__(_subclass(kind))
    wrapper.__dict__ = fields
    return wrapper


def drop_foreign_state(ledger: Ledger) -> None:
    """Free the state of parameters that another rank steps."""
    state = ledger.optimizer.state
    for parameter in [p for p in state if isinstance(p, Tensor) and not ledger.update.owns(p)]:
        del state[parameter]
