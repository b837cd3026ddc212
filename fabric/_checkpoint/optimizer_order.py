"""Recording the names of an optimizer's parameters, so that a load gives each its own state in any order.

Like the records of `layouts.py`, the names are an attribute of the top-level dict. Without them, or where they cannot
be compared, state goes by position, as in torch.
"""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint import plain_data, undo
from fabric._checkpoint.capture import live_state_dict, optimizer_name
from fabric._checkpoint.staging import Source
from fabric._core import tree
from fabric._parallel import parameter_order
from fabric._parallel.optim import GroupNames, parameters_of
from fabric._step.module import original
from fabric._step.optimizer import find_record

_ATTRIBUTE = "_fabric_parameter_names"


def with_names(saved: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, the tree that was captured from `state`, with the names attached."""
    optimizers = plain_data.find(Optimizer, state)
    if not optimizers:
        return saved
    annotated = saved if isinstance(saved, OrderedDict) else OrderedDict(saved)
    setattr(annotated, _ATTRIBUTE, {optimizer_name(path): _names(one, state) for path, one in optimizers.items()})
    return annotated


def follow_saved_order(source: Source, state: Any, saved: Mapping[str, Any], undos: list[undo.Undo]) -> None:
    """Sort the groups of the state's optimizers as they were at the save. Adds to `undos` what reverses that."""
    recorded = getattr(saved, _ATTRIBUTE, {})
    for path, optimizer in plain_data.find(Optimizer, state).items() if recorded else ():
        there, here = recorded.get(optimizer_name(path)), _names(optimizer, state)
        if there is not None and _needs_sorting(source, path, optimizer, there, here):
            undos.append(partial(parameter_order.arrange, optimizer, parameters_of(optimizer)))
            parameter_order.arrange(optimizer, parameter_order.in_order_of(there, here, optimizer))


def _needs_sorting(source: Source, path: tree.Path, optimizer: Optimizer, there: GroupNames, here: GroupNames) -> bool:
    """Raises if the saved state belongs to other parameters."""
    if there == here or sum(map(len, there)) != sum(map(len, here)):  # the optimizer's own load reports the latter
        return False
    difference = parameter_order.difference(there, here, "there", "here")
    if set(chain(*there)) == set(chain(*here)):
        if problem := difference or parameter_order.obstacle(optimizer, here):
            raise source.mismatch(path, f"does not match: {problem}. {parameter_order.ADVICE.removesuffix('.')}")
        return True
    if source.strict and not all(map(_may_be_the_same, chain(*there), chain(*here))):
        raise source.mismatch(
            path, f"is the state of other parameters: {difference}. If they were only renamed, pass strict=False"
        )
    return False


def _may_be_the_same(first: str | None, second: str | None) -> bool:
    """One run may have seen a parameter from a parent module, or from none."""
    return first is None or second is None or f".{first}".endswith(f".{second}") or second.endswith(f".{first}")


def _names(optimizer: Optimizer, state: Any) -> GroupNames:
    """Several models are told apart by their keys in the state, since another run may set them up in another order."""
    record = find_record(optimizer)
    if record is not None and len({module for module, _ in record.step.homes.values()}) == 1:
        return parameter_order.group_names(optimizer, record.step.homes, {})
    labels = {original(module): ".".join(map(str, path)) for path, module in plain_data.find(nn.Module, state).items()}
    for module in labels if record is not None and record.step.homes else ():
        live_state_dict(module)  # which makes FSDP show its shards again, if a forward has gathered them
    return parameter_order.group_names(optimizer, parameter_order.find_homes(optimizer, labels), labels)
