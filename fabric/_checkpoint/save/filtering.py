"""Applying a save's `filter`, unless it would leave out a parameter that is trained."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.state import frozen
from fabric._checkpoint.state.capture import Filter
from fabric._checkpoint.state.omissions import Omissions
from fabric._checkpoint.state.trained import trained_by
from fabric._comm.communicator import Communicator
from fabric._core.tensors import tree
from fabric._core.tensors.torch_private import copy_state_dict_metadata, without_wrapper_names
from fabric._parallel.optimizers.step import parameters_of, state_of
from fabric._quantization.find import weight_keys
from fabric._step.module import original
from fabric.errors import ConfigError


def apply_filter(
    saved: dict[str, Any], state: Mapping[str, Any], filter: Filter, set_up: Iterable[Optimizer], comm: Communicator
) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    """What the filter keeps of the tree, the record of what it leaves out, and None. All ranks call this.

    A load accepts the absence of what was left out, so this is the moment to find that training would be lost. The
    result is then the whole tree, no record, and the message of an error.
    """
    kept, omissions = comm.run_or_raise_all(lambda: _filtered(saved, state, filter))
    by_rank = comm.distinct_objects(_trained_but_omitted(state, omissions, set_up))
    if lost := list(dict.fromkeys(path for paths in by_rank for path in paths)):
        message = (
            f"The filter leaves out {len(lost)} trained parameter(s), such as {tree.show_path(lost[0], 'state')}, so "
            "their training would be lost. `lambda name, value: value.requires_grad` keeps those that are not frozen; "
            "keep any others by name. To save a part on purpose, put model.state_dict() in the state in place of the "
            "model."
        )
        return saved, {}, message
    omissions.checksums = frozen.checksums(state, omissions, comm)
    return kept, omissions.as_record(), None


def _check_filter(filter: Any, state: Mapping[str, Any]) -> None:
    if not (isinstance(filter, Mapping) and all(map(callable, filter.values()))):
        raise ConfigError(
            f"filter={filter!r} is not valid. Give a dict from keys of the state to functions of (name, value)."
        )
    if unknown := [key for key in filter if key not in state]:
        raise ConfigError(f"The filter has the key {unknown[0]!r}, which the state lacks. Its keys are {list(state)}.")


def _filtered(saved: dict[str, Any], state: Mapping[str, Any], filter: Filter) -> tuple[dict[str, Any], Omissions]:
    _check_filter(filter, state)
    kept, omissions = dict(saved), Omissions()
    for key, keep in filter.items():
        if isinstance(saved[key], Mapping):
            kept[key] = _kept_entries(saved[key], state[key], keep)
            if names := [name for name in saved[key] if name not in kept[key]]:
                omissions.names[key] = names
        elif not keep(key, saved[key]):
            del kept[key]
            omissions.keys.append(key)
    return kept, omissions


def _kept_entries(entries: Mapping[str, Any], owner: Any, keep: Callable[[str, Any], bool]) -> dict[str, Any]:
    """A new dict, because `entries` may be its owner's own `__dict__`."""
    shown = dict(entries)
    decided_by: dict[str, str] = {}  # the scales of a quantized weight are kept or left out with it
    if isinstance(owner, nn.Module):  # the parameters themselves, whose `requires_grad` a filter may ask for
        parameters = original(owner).named_parameters(remove_duplicate=False)
        shown |= {without_wrapper_names(name): parameter for name, parameter in parameters}
        for part, weight in weight_keys(original(owner)).items():
            decided_by[without_wrapper_names(part)] = without_wrapper_names(weight)
    kept: Any = OrderedDict() if type(entries) is OrderedDict else {}
    for name, value in entries.items():
        asked = decided_by.get(name, name)
        if keep(asked, shown[asked]):
            kept[name] = value
    copy_state_dict_metadata(entries, kept)
    return kept


def _trained_but_omitted(
    state: Mapping[str, Any], omissions: Omissions, set_up: Iterable[Optimizer]
) -> list[tree.Path]:
    """The paths of the trained parameters that the filter has kept under none of their names.

    A frozen one counts if an optimizer of this state has stepped it. What an earlier stage's optimizer has stepped is
    this stage's base, which `frozen` checks at the load.
    """
    in_state = tensors.instances_of(Optimizer, state).values()
    trained = trained_by([*in_state, *set_up])
    trained |= {p for optimizer in in_state for p in parameters_of(optimizer) if state_of(optimizer).get(p)}
    by_path: dict[tree.Path, Tensor] = {**tensors.instances_of(nn.Parameter, state)}
    for path, module in tensors.instances_of(nn.Module, state).items():
        for name, parameter in original(module).named_parameters(remove_duplicate=False):
            by_path[(*path, without_wrapper_names(name))] = parameter
    omitted: set[tree.Path] = {(key,) for key in omissions.keys}
    omitted |= {(key, name) for key, names in omissions.names.items() for name in names}
    kept = {parameter for path, parameter in by_path.items() if omitted.isdisjoint((path[:1], path[:2]))}
    return [path for path, parameter in by_path.items() if parameter in trained and parameter not in kept]
