"""Naming an optimizer's parameters, so that ranks and runs can tell whether they have them in one order."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from fabric._comm.communicator import Communicator
from fabric._core.tensors.torch_private import without_wrapper_names
from fabric._parallel.optimizers.step import GroupNames, Homes, OptimizerStep, parameters_of


def find_homes(optimizer: Optimizer, modules: Iterable[nn.Module]) -> Homes:
    """For each of the optimizer's parameters, the first of the modules that has it, and its name there."""
    held = set(parameters_of(optimizer))
    homes: Homes = {}
    for module in modules:
        for name, parameter in module.named_parameters():
            if parameter in held:
                homes.setdefault(parameter, (module, without_wrapper_names(name)))
    return homes


def group_names(optimizer: Optimizer, homes: Homes, labels: Mapping[nn.Module, str]) -> GroupNames:
    """The names of each group's parameters. If they are in several modules, a name begins with its module's label."""
    if len({module for module, _ in homes.values()}) > 1:
        names = {parameter: f"{labels[module]}.{name}" for parameter, (module, name) in homes.items()}
    else:
        names = {parameter: name for parameter, (_, name) in homes.items()}
    return [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]


def match_across_ranks(step: OptimizerStep, modules: Sequence[nn.Module], comm: Communicator) -> None:
    """Give an optimizer rank 0's order. `modules` are those that were set up.

    This communicates only if the parameters' names have changed since the last call.
    """
    optimizer = step.optimizer
    held = set(parameters_of(optimizer))
    # Inside `full_parameters` a module holds other tensors than its shards, so the earlier names are kept.
    earlier = {parameter: home for parameter, home in step.homes.items() if parameter in held and home[0] in modules}
    step.homes = earlier | find_homes(optimizer, modules)
    used = {module for module, _ in step.homes.values()}
    labels = {module: f"models[{index}]" for index, module in enumerate(filter(used.__contains__, modules))}
    own = group_names(optimizer, step.homes, labels)
    if own == step.names:
        return
    with comm.call("setup"):
        first, *others = comm.distinct_objects(own)
    if others:
        from fabric._parallel.optimizers.parameter_order import sort_as_on_rank_zero

        sort_as_on_rank_zero(optimizer, own, first, others)
    step.names = first
    step.on_parameters_matched(were_reordered=bool(others))
