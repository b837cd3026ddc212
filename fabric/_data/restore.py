"""Continuing from a checkpoint: checking a loader's saved state, and restoring it and the numbering of loaders."""

from typing import Any

from torch.utils.data import IterableDataset

from fabric._core.config.settings import whole_number
from fabric._data.numbering import Kind, LoaderNumber, LoaderNumbering
from fabric._data.reading.position import Order, Position
from fabric._data.reading.source import Source
from fabric.errors import CheckpointError

_KEYS = {"epoch", "position", "seed", "index", "world_size"}


def checked_state(state: dict[str, Any], source: Any) -> dict[str, Any]:
    """This rank's part of a saved state. Raises if `source`, a stream's or an indexed one, cannot continue from it."""
    if not isinstance(state, dict) or not state.keys() >= _KEYS:
        raise CheckpointError(f"This is not the state of a set-up loader: {str(state)[:200]}")
    if "ranks" in state and source.per_rank and state["world_size"] == source.ranks:
        state = state["ranks"][source.rank]
    elif "ranks" in state:  # the ranks have changed, so all follow the most advanced
        state = max(state["ranks"], key=lambda rank_state: rank_state["position"])
    state = {**state, **{name: whole_number(name, state[name], least=0) for name in ("epoch", "position")}}
    if state["position"] and not isinstance(source.loader.dataset, IterableDataset):
        _check_same_samplers(state, source)
    elif state["position"]:
        source.check_can_resume(state)
    return state


def _check_same_samplers(saved: dict[str, Any], source: Source) -> None:
    if "begins" not in saved:
        raise CheckpointError("The saved position is that of a stream, but this loader's data set is map-style.")
    saved_samplers = 1 if saved["shared_order"] else saved["world_size"]
    samplers = source.ranks if source.per_rank else 1
    if saved_samplers != samplers:
        raise CheckpointError(
            f"The checkpoint's loader used {_describe_samplers(saved_samplers)}, but this one uses "
            f"{_describe_samplers(samplers)}, so its position cannot be restored. Each rank has its own sampler "
            "if that splits the data itself, or with use_distributed_sampler=False. Resume with the same number "
            "of ranks and the same set-up, or from the end of an epoch."
        )


def _describe_samplers(count: int) -> str:
    return "one shared sampler" if count == 1 else f"a sampler for each of {count} ranks"


def restore_loader(state: dict[str, Any], source: Source, number: LoaderNumber) -> Position:
    """Give a loader the seed and the number of a checked state. Returns the position at which it goes on."""
    # With another number of ranks, a loader that relies on each rank's own seed starts the new epoch with that.
    if state["position"] or not source.per_rank or state["world_size"] == source.ranks:
        source.seed, source.index = state["seed"], state["index"]
    if not number.was_used:
        kind = number.kind
        if kind.next_index == number.index + 1 > kind.after_used > 0:  # the next of its kind gets the unused number
            kind.next_index = number.index
        number.index = number.saved_index = source.index
    order = Order(*state.get("order", [state["epoch"]]))  # in an older checkpoint, it may not be the epoch's own
    return Position(state["epoch"], order, state["position"], state.copy)


def check_same_order(saved: list[int], begins: list[int], epoch: int) -> None:
    """Raise unless the order of a resumed pass begins as the saved one did."""
    if saved != begins:
        raise CheckpointError(
            f"The loader cannot resume within epoch {epoch}: its order began {saved}, and now begins {begins}. Either "
            "the data has changed, or the sampler keeps state between epochs and needs a set_epoch method. To skip the "
            f"rest of this epoch, call loader.set_epoch({epoch + 1})."
        )


def restore_numbering(state: dict[str, Any], numbering: LoaderNumbering) -> None:
    """Continue the numbering of a saved run."""
    numbering.count = max(numbering.count, state["count"])
    for name, saved in (state["kinds"] if "kinds" in state else _kinds_of_older_state(state)).items():
        kind = numbering.kinds.setdefault(name, Kind())
        kind.first = saved["first"] + kind.first[len(saved["first"]) :]
        kind.after_used = saved["after_used"]
        if kind.after_used:
            kind.next_index, kind.unused = max(kind.after_used, kind.first[-1] + 1), 0


def _kinds_of_older_state(state: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints list the loaders that were alive. The others of a kind counted on from `count`."""
    kinds: dict[str, Any] = {}
    for loader in state["loaders"]:
        kind = kinds.setdefault(loader["description"], {"first": [], "after_used": 0})
        kind["first"].append(loader["index"])
        if loader["epoch"] or loader["description"] in state["dropped"]:
            kind["after_used"] = state["count"]
    return kinds
