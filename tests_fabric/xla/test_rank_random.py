"""Ranks that are threads fork only their devices' generators."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests_fabric.helpers.harness import jobs


def _draws(fabric):
    def draw():
        return torch.rand((), device=fabric.device).item()

    fabric.seed_everything(0)
    fabric.barrier()
    fabric.setup(nn.Identity())
    own, shared = [], []
    for _ in fabric.setup_dataloader(DataLoader(range(2 * fabric.world_size))):
        own.append(draw())
        with fabric.shared_rng():
            shared += [draw(), torch.rand(()).item()]
    return own, [*shared, draw()]


@jobs(["xla4"])
def test_replicas_draw_their_own_numbers_only_in_a_loop(job):
    own, shared = zip(*job.run(_draws), strict=True)
    assert len({number for numbers in own for number in numbers}) == 8
    assert all(numbers == shared[0] for numbers in shared) and len(set(shared[0])) == 5
