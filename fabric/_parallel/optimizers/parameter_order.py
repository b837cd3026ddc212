"""Keeping an optimizer's parameters in one order on all ranks, and from one run to the next.

A group that is built from a set has another order in each process. But a state dict, ZeRO and any optimizer that
communicates know a parameter by its position. So set-up sorts each group as it is on rank 0, and a load sorts it as it
was at the save, both by the parameters' names. After that, a position means the same parameter everywhere.

The groups themselves are never reordered, since schedulers and the user's own code refer to them by position.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from fabric._core.tensors import tree
from fabric._parallel.optimizers.step import GroupNames, optimizers_in, parameters_of
from fabric.errors import MismatchError

ADVICE = "Build the groups from lists, such as `[p for name, p in model.named_parameters() if ...]`, and not from sets."


def sort_as_on_rank_zero(optimizer: Optimizer, own: GroupNames, first: GroupNames, others: list[GroupNames]) -> None:
    """`first` are rank 0's names, and `others` those of any ranks that differ. Raises if sorting is not enough."""
    for theirs in others:
        if problem := difference(first, theirs, "on rank 0", "on another rank") or obstacle(optimizer, first):
            raise MismatchError(
                f"The ranks' {type(optimizer).__name__} optimizers do not match: {problem}. Every rank must train the "
                f"same parameters in the same groups. {ADVICE}"
            )
    if own != first:
        arrange(optimizer, in_order_of(first, own, optimizer))


def difference(first: GroupNames, second: GroupNames, first_place: str, second_place: str) -> str | None:
    """In words, how two optimizers differ, if that is in more than the order within their groups."""
    first_groups, second_groups = (
        {name: f"in group {index}" for index, group in enumerate(groups) for name in group if name is not None}
        for groups in (first, second)
    )
    for name in first_groups | second_groups:
        one, other = first_groups.get(name, "in no group"), second_groups.get(name, "in no group")
        if one != other:
            return f"{name!r} is {one} {first_place}, but {other} {second_place}"
    first_sizes, second_sizes = list(map(len, first)), list(map(len, second))
    if first_sizes != second_sizes:
        return f"the groups have {first_sizes} parameters {first_place}, but {second_sizes} {second_place}"
    return None


def obstacle(optimizer: Optimizer, names: GroupNames) -> str | None:
    """In words, why sorting this optimizer's groups by name would not be enough."""
    if any(group.count(None) > 1 for group in names):
        return "the parameters are in another order, and several are in no set-up model, so they have no names"
    held = set(parameters_of(optimizer))
    for holder in optimizers_in(optimizer):
        fields = [value for name, value in vars(holder).items() if name not in ("state", "param_groups", "defaults")]
        fields += [value for group in holder.param_groups for name, value in group.items() if name != "params"]
        leaves = [leaf for field in fields if isinstance(field, list | tuple | dict) for _, leaf in tree.leaves(field)]
        has_own_lists = any(isinstance(leaf, Tensor) and leaf.dim() > 0 for leaf in leaves)
        if has_own_lists or not held.issuperset(parameters_of(holder)):
            return "the parameters are in another order, and the optimizer keeps tensors of its own in that order"
    return None


def in_order_of(wanted: GroupNames, own: GroupNames, optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, whose names are `own`, in the order of `wanted`."""
    order = []
    for wanted_names, own_names, group in zip(wanted, own, optimizer.param_groups, strict=True):
        by_name = dict(zip(own_names, group["params"], strict=True))
        order += [by_name[name] for name in wanted_names]
    return order


def arrange(optimizer: Optimizer, order: Sequence[Tensor]) -> None:
    """Sort each group in place. The state follows by itself, since it is keyed by parameter."""
    position = {parameter: index for index, parameter in enumerate(order)}
    for holder in optimizers_in(optimizer):  # a wrapper may share its groups with an inner one, or not
        for group in holder.param_groups:
            positions = [position[parameter] for parameter in group["params"]]
            indices = sorted(range(len(positions)), key=positions.__getitem__)
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][index] for index in indices]
