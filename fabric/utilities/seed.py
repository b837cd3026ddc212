"""Seeding, under Lightning's names."""

import torch

from fabric._core.process import seeds
from fabric._core.process.seeds import seed_again as reset_seed
from fabric._core.process.seeds import seed_everything
from fabric.utilities.rank_zero import rank_zero_only

__all__ = ["pl_worker_init_function", "reset_seed", "seed_everything"]


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """A `worker_init_fn` that gives each worker of each rank its own seed for Python, NumPy and torch."""
    seeds.seed_host(seeds.derive(torch.initial_seed(), worker_id, rank_zero_only.rank if rank is None else rank))
