"""Checking that a loader can continue from a saved state, before anything is changed."""

from typing import Any

from fabric._core.config.settings import whole_number
from fabric._data.indexed.source import IndexedSource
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
    if state["position"] and isinstance(source, IndexedSource):
        _check_same_samplers(state, source)
    elif state["position"]:
        source.check_can_resume(state)
    return state


def _check_same_samplers(saved: dict[str, Any], source: IndexedSource) -> None:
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
