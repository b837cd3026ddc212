"""Every Fabric of a process gets a process group that suits its device and its timeout."""

import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fabric import Fabric
from fabric.errors import RankFailedError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import JOBS, Job, jobs


def averaged_gradient(fabric):
    model = fabric.setup(torch.nn.Linear(1, 1, bias=False))
    fabric.backward(model(torch.full((1,), 2.0 * fabric.global_rank, device=fabric.device)).sum())
    total = fabric.all_reduce(torch.ones(999, device=fabric.device), reduce_op="sum")
    return model.weight.grad.item(), total[0].item(), fabric.strategy.comm.backend


class OnTheCpuFirst(DDPStrategy):
    """Before this strategy connects, something else starts the default group."""

    def __init__(self, first, **options):
        super().__init__(**options)
        self.first = first

    def connect(self, cluster):
        if self.first == "fabric":
            Fabric(accelerator="cpu", strategy="ddp").launch()
        else:
            dist.init_process_group(self.first)
        return super().connect(cluster)


@pytest.mark.simulated
@jobs(["cuda-ddp2", "npu-ddp2"])
@pytest.mark.parametrize("first", [None, "fabric", "{backend}", "cpu:gloo", "cpu:gloo,{device}:{backend}"])
def test_a_fabric_on_the_cpu_and_one_on_a_device_share_a_job(job, first):
    def scenario(fabric):
        on_cpu = Fabric(accelerator="cpu", strategy="ddp")
        return [averaged_gradient(one) for one in (fabric, on_cpu, fabric)]

    backend = dist.get_default_backend_for_device(job.accelerator)
    if first:
        job = Job(partial(OnTheCpuFirst, first.format(device=job.accelerator, backend=backend)), 2, job.accelerator)
    for on_device, on_cpu, again in job.run(scenario):
        assert on_device[:2] == on_cpu[:2] == again[:2] == (1, 2)
        assert backend in on_device[2] and "gloo" in on_cpu[2]


@pytest.mark.slow
def test_each_fabric_has_its_own_timeout():
    def scenario(fabric):
        if fabric.is_global_zero:  # one that only some ranks construct waits for nobody
            Fabric(accelerator="cpu", strategy=DDPStrategy(timeout=timedelta(hours=1))).launch()
        assert Fabric(accelerator="cpu", strategy="ddp").strategy.comm is fabric.strategy.comm
        assert fabric.strategy.comm.process_group is dist.group.WORLD

        hasty = Fabric(accelerator="cpu", strategy=DDPStrategy(timeout=timedelta(seconds=2)))
        fabric.barrier()
        assert hasty.strategy.comm.process_group is not dist.group.WORLD
        time.sleep(2.5 * fabric.global_rank)
        fabric.barrier()
        time.sleep(1000 * fabric.global_rank)
        hasty.all_reduce(1)

    with pytest.raises(RankFailedError, match=r"rank 0 has waited 2 s in all_reduce .* rank\(s\) \[1\]"):
        JOBS["ddp2"].run(scenario)
