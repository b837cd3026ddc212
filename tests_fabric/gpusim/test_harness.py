"""The harness starts ranks on GPUs, and its counters count there. All but the last run on real GPUs too."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from fabric.strategies import DDPStrategy
from tests_fabric.helpers.costs import Collective, collectives, device_memory, host_waits
from tests_fabric.helpers.harness import Job, gpu_count, jobs, on_ranks


@jobs(["cuda-nccl1", "cuda-ddp3"])
def test_ranks_get_local_code_and_the_environment(job, monkeypatch):
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")

    class Doubling(nn.Identity):
        def forward(self, x):
            return 2 * super().forward(x)

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    def scenario(fabric):
        return str(fabric.device), Doubling()(factorial(3)), os.environ["SET_BY_THE_TEST"]

    assert job.run(scenario) == [(f"cuda:{rank}", 12, "yes") for rank in range(job.ranks)]


@pytest.mark.cuda
def test_a_job_that_needs_more_gpus_than_there_are_skips():
    with pytest.raises(pytest.skip.Exception, match="cuda devices"):
        Job(DDPStrategy, gpu_count() + 1, "cuda").run(print)


@on_ranks(["cuda-nccl1", "cuda-ddp2"])
def test_the_counters(fabric):
    x = torch.ones(1024, device=fabric.device)
    dist.all_reduce(x)  # the first call sets NCCL up
    with device_memory() as memory, collectives() as calls, host_waits() as waits:
        dist.all_reduce(x.half())
        assert not waits
        x[0].item()
    assert calls == [Collective("all_reduce", torch.float16, 2048, fabric.world_size, "cuda")]
    assert len(waits) == 1 and waits[0].startswith(__file__)
    assert memory.growth == 2048


@pytest.mark.simulated
@on_ranks(["cuda-gloo2"])
def test_gloo_cannot_gather_a_dtensor_and_urgent_streams_have_their_own_pool(fabric):
    shard = DTensor.from_local(torch.ones(2, device=fabric.device), fabric.strategy.device_mesh, [Shard(0)])
    with pytest.raises(RuntimeError, match="gloo would crash"):
        shard.full_tensor()
    usual, urgent = ({torch.cuda.Stream(priority=priority).stream_id for _ in range(40)} for priority in (0, -1))
    assert len(usual) == len(urgent) == 32 and not usual & urgent
