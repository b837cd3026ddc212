"""Merging the ranks' shards of optimizer state under ZeRO, where `optimizer.state_dict()` gives only a rank's own.

This works on the captured tree, so it does not matter who has called that method: the save, an object that holds the
optimizer, or the script, as in `fabric.save(path, {"optimizer": optimizer.state_dict()})`.
"""

from typing import Any

from fabric._checkpoint import plain_data
from fabric._checkpoint.restore_optimizer import has_torch_layout
from fabric._comm.communicator import Communicator
from fabric._core import tree


def merge(saved: Any, comm: Communicator) -> None:
    """Add to each optimizer state dict in rank 0's tree the entries that only other ranks have. All ranks call this."""
    found = _state_dicts(saved, ())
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


def _state_dicts(node: Any, path: tree.Path) -> dict[tree.Path, Any]:
    if has_torch_layout(node):
        return {path: node}
    found: dict[tree.Path, Any] = {}
    for key, value in (None if plain_data.is_plain(node) else tree.children(node)) or ():
        found |= _state_dicts(value, (*path, key))
    return found
