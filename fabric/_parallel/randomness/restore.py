"""Restoring a rank's random state from those that the ranks of a saved run had."""

from typing import Any

import torch

from fabric._core.process import seeds
from fabric._parallel.mesh import Mesh
from fabric._parallel.randomness.generators import Generators


def restore(states: list[dict[str, Any]], mesh: Mesh, generators: Generators) -> list[str]:
    """See `RankRandom.load_state_dicts`. Returns the names of the generators that the program had seeded by rank."""
    accelerator, device = generators.accelerator, mesh.comm.device
    was_seeded_apart = len({torch.Generator().set_state(state["torch"]).initial_seed() for state in states}) > 1
    new_seed = seeds.derive(
        states[0]["torch"].numpy().tobytes().hex(), mesh.data_rank if was_seeded_apart else 0, mesh.data_world_size
    )
    own = states[_saved_rank_to_follow(states, mesh)] if len(states) == mesh.comm.size else {}
    if own:
        seeds.set_host_state(own)
    else:
        seeds.seed_host(new_seed)
    if accelerator.ranks_are_threads and "thread" in own:
        generators.host.set_state(own["thread"])
    if accelerator.name in own:
        accelerator.set_random_state(device, own[accelerator.name])
    else:
        accelerator.seed(device, new_seed)
    return own.get("seeded_apart", list(seeds.GLOBAL_NAMES) if was_seeded_apart else [])


def _saved_rank_to_follow(states: list[dict[str, Any]], mesh: Mesh) -> int:
    """Ranks that get the same batches must draw the same numbers, even if they were saved in another layout."""
    data_ranks = [mesh.data_rank_of(rank) for rank in range(mesh.comm.size)]
    if [state.get("data_rank") for state in states] == data_ranks:
        return mesh.comm.rank
    return data_ranks.index(mesh.data_rank)
