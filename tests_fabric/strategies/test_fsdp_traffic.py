"""FSDP's traffic between CPU ranks on one machine: over shared memory, in buffers that are reused."""

import math
import os
import platform
import resource
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from fabric._parallel.sharded import gathering
from fabric.errors import OutOfStepError, RankFailedError
from fabric.strategies import FSDPStrategy, ModelParallelStrategy
from tests_fabric.helpers.costs import collectives
from tests_fabric.helpers.harness import JOBS, Job, on_gpus, on_ranks, seeded, whole

pytestmark = pytest.mark.skipif(on_gpus() or platform.system() != "Linux", reason="for CPU ranks on Linux")


def layers(*widths):
    with seeded(0):
        return nn.Sequential(*map(nn.Linear, widths, widths[1:])).double()


def check_gradients(fabric):
    """The blocks differ in size, and some need several rounds. A third pass adds to gradients that were kept."""
    widths = (5, 701, 400, 1001, 300, 7)
    plain, model = layers(*widths), fabric.setup(layers(*widths))
    data = torch.randn(3, 12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    with collectives() as calls:
        for batch in data:
            plain(batch).square().mean().backward()
            fabric.backward(model(batch.chunk(fabric.world_size)[fabric.global_rank]).square().mean())
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(found.grad), expected.grad, rtol=0, atol=1e-13)
    return {call.name for call in calls}


@pytest.mark.parametrize(("name", "over_gloo"), [("fsdp3", set()), ("hybrid2x2", {"all_reduce"})])
def test_gradients_are_those_of_one_process(name, over_gloo):
    assert JOBS[name].run(check_gradients)[0] == over_gloo


def test_a_buffer_is_not_reused_while_a_prefetch_holds_it():
    def prefetch_all(model, mesh):
        for module in (*model, model):
            fully_shard(module, mesh=mesh["data_parallel"])
        model[0].set_modules_to_forward_prefetch(list(model[1:]))
        model[-1].set_modules_to_backward_prefetch(list(model[:-1]))
        return model

    assert Job(partial(ModelParallelStrategy, prefetch_all, 2, 1), 2).run(check_gradients)[0] == set()


@on_ranks(["fsdp3"])
def test_uneven_and_empty_shards_are_gathered(fabric):
    for shape, dim in [((7, 2), 0), ((1, 5), 0), ((4,), 0), ((2, 4, 3), 1), ((3, 2), 1), ((0, 2), 0)]:
        values = torch.arange(math.prod(shape)).view(shape)
        sharded = distribute_tensor(values, fabric.strategy.device_mesh, [Shard(dim)], src_data_rank=None)
        with collectives() as calls:
            found = gathering.full_tensor(sharded, fabric.strategy.comm)
        assert torch.equal(found, values) and found.is_contiguous() and not calls


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
@on_ranks(["fsdp2"])
def test_a_forward_does_not_leave_the_whole_model_resident(fabric):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    with fabric.init_module(empty_init=True):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(96)))
    model = fabric.setup(model)
    for parameter in model.parameters():
        parameter.to_local()  # a shard has no values, and so no pages, until its first use
    before = resident()
    output = model(torch.ones(2, 1024))
    assert output.requires_grad and resident() - before < 0.5 * 96 * 2**22


def _backward_without_rank_1(fabric, instead):
    model = fabric.setup(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    loss = model(torch.ones(2, 4)).sum()
    instead(model) if fabric.global_rank == 1 else loss.backward()


@pytest.mark.parametrize(
    ("instead", "error", "message"),
    [
        (lambda model: time.sleep(60), RankFailedError, r"waited 3 s in backward at .* \[1\], which did not get"),
        (lambda model: os._exit(0), RankFailedError, "rank 1"),
        (lambda model: model(torch.ones(2, 4)), OutOfStepError, r"rank 0: backward .*\n  rank 1: forward"),
    ],
    ids=["late", "gone", "elsewhere"],
)
def test_a_rank_that_misses_a_backward_pass_is_named(instead, error, message):
    with pytest.raises(error, match=message):
        Job(partial(FSDPStrategy, timeout=timedelta(seconds=3)), 2).run(_backward_without_rank_1, instead)
