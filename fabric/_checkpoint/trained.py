"""Finding the trained parameters that a filter or an export would leave out."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import plain_data
from fabric._checkpoint.omissions import Omissions
from fabric._core import tree
from fabric._core.torch_private import without_wrapper_names
from fabric._parallel.optim import parameters_of, state_of
from fabric._step.module import original


def trained_by(optimizers: Iterable[Optimizer]) -> set[Tensor]:
    """The parameters that these optimizers step."""
    return {parameter for optimizer in optimizers for parameter in parameters_of(optimizer) if parameter.requires_grad}


def left_out(state: Mapping[str, Any], omissions: Omissions, set_up: Iterable[Optimizer]) -> list[tree.Path]:
    """The paths of the trained parameters that the filter has kept under none of their names.

    A frozen one counts if an optimizer of this state has stepped it. What an earlier stage's optimizer has stepped is
    this stage's base, which `frozen` checks at the load.
    """
    in_state = plain_data.find(Optimizer, state).values()
    trained = trained_by([*in_state, *set_up])
    trained |= {p for optimizer in in_state for p in parameters_of(optimizer) if state_of(optimizer).get(p)}
    by_path: dict[tree.Path, Tensor] = {**plain_data.find(nn.Parameter, state)}
    for path, module in plain_data.find(nn.Module, state).items():
        for name, parameter in original(module).named_parameters(remove_duplicate=False):
            by_path[(*path, without_wrapper_names(name))] = parameter
    omitted: set[tree.Path] = {(key,) for key in omissions.keys}
    omitted |= {(key, name) for key, names in omissions.names.items() for name in names}
    kept = {parameter for path, parameter in by_path.items() if omitted.isdisjoint((path[:1], path[:2]))}
    return [path for path, parameter in by_path.items() if parameter in trained and parameter not in kept]
