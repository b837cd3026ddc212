"""Giving each rank the values that it saved itself, in place of rank 0's. `save/rank_values.py` records them."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.format.nesting import check_nesting
from fabric._checkpoint.load.staging import Source
from fabric._checkpoint.state import records
from fabric._core.process.callsite import warn
from fabric._core.tensors import tree


def tree_of_this_rank(source: Source, state: Mapping[str, Any]) -> Any:
    """The checkpoint's tree with this rank's own values. On another number of ranks it is rank 0's, with a warning."""
    saved, comm = source.saved, source.strategy.comm
    check_nesting(by_rank := getattr(saved, records.RANK_VALUES, []))
    # A rank that gave no state dict, as after `full_state_dict`, loads rank 0's into its model or optimizer.
    trained = {*tensors.instances_of(nn.Module, state), *tensors.instances_of(Optimizer, state)}
    by_rank = [{at: own for at, own in one.items() if at not in trained or own} for one in by_rank]
    if len(by_rank) == comm.size:
        return _with_values(saved, by_rank[comm.rank])
    paths = dict.fromkeys(path for own in by_rank for path in own if path[0] in (state or saved))
    if paths and comm.rank == 0:
        names = [tree.show_path(path, "state") for path in paths]
        warn(
            f"{source.name} was saved by {len(by_rank)} ranks, which had their own values of {', '.join(names[:10])}"
            f"{f' and {len(names) - 10} more' if names[10:] else ''}. This job has {comm.size}, so each rank gets rank "
            "0's. Reduce such a value before the save, or reset it after the load."
        )
    return saved


def _with_values(node: Any, values: dict[tree.Path, Any]) -> Any:
    """A copy of `node` with these values, whose paths begin at it."""
    if () in values:
        return values[()]
    by_key: dict[Any, dict[tree.Path, Any]] = {}
    for path, value in values.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    items = dict(tree.children(node) or ())
    for key, inner in by_key.items():
        items[key] = _with_values(items.get(key, {}), inner)
    return tree.rebuild(node, list(items.items())) if values else node
