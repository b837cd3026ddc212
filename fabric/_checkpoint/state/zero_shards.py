"""Merging the ranks' shards of optimizer state under ZeRO, where `optimizer.state_dict()` gives only a rank's own.

This works on the captured tree, so it does not matter who has called that method: the save, an object that holds the
optimizer, or the script, as in `fabric.save(path, {"optimizer": optimizer.state_dict()})`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fabric._comm.communicator import Communicator
from fabric._core.tensors import tree


def has_torch_layout(saved: Any) -> bool:
    """Whether this has the `state` and `param_groups` that `torch.optim.Optimizer.state_dict` returns."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
        return False
    groups = saved.get("param_groups")
    return isinstance(groups, list | tuple) and all(isinstance(g, Mapping) and "params" in g for g in groups)


def merge(saved: Any, comm: Communicator) -> list[tree.Path]:
    """Add to each optimizer state dict in rank 0's tree the entries that only other ranks have. All ranks call this.

    Returns the paths of those state dicts.
    """
    found = _state_dicts(saved, ())
    for state_dict in found.values():  # an empty entry stands for another rank's
        state_dict["state"] = {key: entry for key, entry in state_dict["state"].items() if entry != {}}
    on_rank_zero = comm.broadcast({path: set(state_dict["state"]) for path, state_dict in found.items()})
    parts = comm.gather_object(
        {
            path: {key: entry for key, entry in found[path]["state"].items() if key not in keys}
            for path, keys in on_rank_zero.items()
            if path in found
        }
    )
    for path, state_dict in found.items():
        if others := {key: entry for part in parts for key, entry in part.get(path, {}).items()}:
            merged = {**state_dict["state"], **others}
            order = [key for group in state_dict["param_groups"] for key in group["params"] if key in merged]
            state_dict["state"] = dict.fromkeys(order) | merged
    return list(found)


def is_share_of_rank_zero(sizes: Sequence[int], has_state: Sequence[bool]) -> bool:
    """Whether, of trained parameters of these sizes, exactly those have state that ZeRO gives to rank 0 of some job.

    That is what earlier releases let `torch.save(optimizer.state_dict())` write. They gave out the largest parameter
    first, each to the rank that had least.
    """
    largest_first = sorted(zip(sizes, has_state, strict=True), key=lambda pair: -pair[0])

    def fits(ranks: int) -> bool:
        loads = [0] * ranks
        for size, is_saved in largest_first:
            owner = loads.index(min(loads))
            if is_saved != (owner == 0):
                return False
            loads[owner] += size
        return True

    return not all(has_state) and any(map(fits, range(2, len(sizes) + 1)))


def _state_dicts(node: Any, path: tree.Path) -> dict[tree.Path, Any]:
    if has_torch_layout(node):
        return {path: node}
    found: dict[tree.Path, Any] = {}
    for key, value in tree.children(node) or ():
        found |= _state_dicts(value, (*path, key))
    return found
