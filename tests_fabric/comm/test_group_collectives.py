"""The collectives that sharded models use, against their definitions, and with ranks that fail."""

import functools
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fabric._comm.group_collectives import GroupCollectives
from fabric.errors import MismatchError, OutOfStepError, RankFailedError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import JOBS, Job, on_gpus, on_ranks

on_cpus = pytest.mark.skipif(on_gpus(), reason="a device's own backend waits")


def upper_ranks(fabric):
    """The collectives of ranks 1 and 2. Rank 0 gets None."""
    group = dist.new_group([1, 2])
    return GroupCollectives(fabric.strategy.comm, group) if fabric.global_rank else None


def check_all(collectives, length, dtype, device):
    rank, size = collectives.rank, collectives.size
    generator = torch.Generator().manual_seed(length)
    values = torch.randint(-9, 9, (size, size, length), generator=generator).to(device, dtype)  # sums are exact

    total = values[rank].clone()
    collectives.all_reduce(total)
    assert torch.equal(total, values.sum(0))

    gathered = torch.zeros_like(values)
    collectives.all_gather(gathered, values[rank])
    assert torch.equal(gathered, values)
    gathered.zero_()[rank] = values[rank]
    collectives.all_gather(gathered, gathered[rank])
    assert torch.equal(gathered, values)

    part = values.new_empty(length)
    collectives.reduce_scatter(part, values[rank].clone())
    assert torch.equal(part, total[rank])
    collectives.reduce_scatter(part, values[rank].clone(), "mean")
    torch.testing.assert_close(part, total[rank] / size)

    received = torch.empty_like(values[rank])
    collectives.all_to_all(received, values[rank])
    assert torch.equal(received, values[:, rank])

    rows = [[(2 * sender + receiver) % 3 for receiver in range(size)] for sender in range(size)]
    sent = torch.cat([values[rank, to].expand(rows[rank][to], -1) for to in range(size)])
    expected = torch.cat([values[sender, rank].expand(rows[sender][rank], -1) for sender in range(size)])
    received = torch.empty_like(expected)
    collectives.all_to_all(received, sent, [row[rank] for row in rows], rows[rank])
    assert torch.equal(received, expected)


@on_ranks(["ddp3", "ddp3-gloo"])
def test_they_match_their_definitions(fabric):
    comm = fabric.strategy.comm
    for collectives in filter(None, [GroupCollectives(comm, comm.process_group), upper_ranks(fabric)]):
        assert collectives.uses_shared_memory == comm.uses_shared_memory
        for length, dtype in [(1, torch.float64), (241, torch.bfloat16), (2**18 + 3, torch.float32)]:
            check_all(collectives, length, dtype, fabric.device)


@on_cpus
@on_ranks(["ddp3"])
def test_ranks_that_send_different_things_get_an_error(fabric):
    splits, lengths = upper_ranks(fabric), upper_ranks(fabric)
    if fabric.global_rank:
        with pytest.raises(MismatchError, match=r"the ranks \[1, 2\] send each other"):
            splits.all_to_all(torch.empty(3), torch.ones(2), [1, 2], [1, 1])
        with pytest.raises(OutOfStepError, match=r"rank 1: .*\(sum of 4 bytes\)\n  rank 2: .*\(sum of 8 bytes\)"):
            lengths.all_reduce(torch.ones(fabric.global_rank))


@pytest.mark.slow
@on_cpus
def test_a_wait_ends_with_the_jobs_call_and_the_missing_rank():
    def scenario(fabric):
        pair = upper_ranks(fabric)
        with fabric.strategy.comm.call("forward") if fabric.global_rank < 2 else torch.no_grad():
            if fabric.global_rank == 1:
                pair.all_reduce(torch.ones(1))
        time.sleep(60)

    with pytest.raises(RankFailedError, match=r"rank 1 has waited 2 s in forward at .* \[2\], which did not get"):
        Job(functools.partial(DDPStrategy, timeout=timedelta(seconds=2)), 3).run(scenario)


@on_cpus
def test_a_rank_that_has_gone_ends_the_wait():
    def scenario(fabric):
        pair = upper_ranks(fabric)
        if fabric.global_rank == 2:
            os._exit(0)
        if fabric.global_rank == 1:
            pair.all_reduce(torch.ones(1))
        time.sleep(60)

    with pytest.raises(RankFailedError, match="rank 2"):
        JOBS["ddp3"].run(scenario)
