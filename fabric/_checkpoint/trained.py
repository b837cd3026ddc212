"""Finding the trained parameters that a filter or an export would leave out."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint import plain_data
from fabric._checkpoint.capture import Filter
from fabric._checkpoint.omissions import Omissions
from fabric._core import tree
from fabric._core.torch_private import without_wrapper_names
from fabric._parallel.optim import parameters_of, state_of
from fabric._step.module import original


def trained_by(optimizers: Iterable[Optimizer]) -> set[Tensor]:
    """The parameters that these optimizers step, or have stepped before they were frozen."""
    return {p for one in optimizers for p in parameters_of(one) if p.requires_grad or state_of(one).get(p)}


def left_out(state: Mapping[str, Any], omissions: Omissions, trained: set[Tensor]) -> list[tree.Path]:
    """The paths of the trained parameters that the filter has kept under none of their names."""
    by_path: dict[tree.Path, Tensor] = {**plain_data.find(nn.Parameter, state)}
    for path, module in plain_data.find(nn.Module, state).items():
        for name, parameter in original(module).named_parameters(remove_duplicate=False):
            by_path[(*path, without_wrapper_names(name))] = parameter
    omitted: set[tree.Path] = {(key,) for key in omissions.keys}
    omitted |= {(key, name) for key, names in omissions.names.items() for name in names}
    kept = {parameter for path, parameter in by_path.items() if omitted.isdisjoint((path[:1], path[:2]))}
    return [path for path, parameter in by_path.items() if parameter in trained and parameter not in kept]


def also_keeping(filter: Filter, paths: Iterable[tree.Path]) -> Filter:
    """A filter that keeps these paths too."""
    entries = {path[:2] for path in paths}

    def keeps(key: str, keep: Callable[[str, Any], bool], name: str, value: Any) -> bool:
        return (key,) in entries or (key, name) in entries or keep(name, value)

    return {key: partial(keeps, key, keep) for key, keep in filter.items()}
