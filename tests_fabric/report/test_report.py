"""Reports of real ranks. A cause is planted as a sleep, which is long beside anything else that a step does."""

import copy
import csv
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric._core.process import spans
from fabric.loggers import CSVLogger
from tests_fabric import gpusim
from tests_fabric.helpers.costs import host_waits
from tests_fabric.helpers.harness import Block, on_ranks

PAUSE, STEPS = 0.25, 3


class Samples(torch.utils.data.Dataset):
    pause = 0.0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(self.pause)
        return torch.ones(4)


class SlowToSave:
    def state_dict(self):
        time.sleep(STEPS * PAUSE)
        return {}

    def load_state_dict(self, state):
        time.sleep(PAUSE)


class Loop:
    def __init__(self, fabric):
        self.fabric, self.samples = fabric, Samples()
        model = nn.Sequential(nn.Linear(4, 4), Block(4), Block(4))
        self.model, self.optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
        self.batches = iter(fabric.setup_dataloader(DataLoader(self.samples)))
        self.run(steps=1)

    def run(self, pause=0.0, pause_in_backward=0.0, steps=STEPS, backward=None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.model(next(self.batches)).sum()
            time.sleep(pause)
            loss.register_hook(lambda _: time.sleep(pause_in_backward))
            (backward or self.fabric.backward)(loss)
            self.optimizer.step()

    def report(self, **options):
        self.fabric.report()
        self.run(**options)
        return self.fabric.report()


# Simulated NCCL blocks in the call that sends a bucket, in the middle of backward. Real NCCL has the stream wait later.
OVERLAPPED_ON_GPUS = [] if gpusim.IS_ACTIVE else ["cuda-ddp2"]


@pytest.mark.slow
@on_ranks(["ddp2", "ddp3-gloo", "zero2", "fsdp3", "cuda-ddp3-flat", "cuda-fsdp2", "npu-fsdp2", *OVERLAPPED_ON_GPUS])
def test_a_slow_rank_is_named_with_its_cause(fabric):
    loop, last = Loop(fabric), fabric.world_size - 1
    pause = PAUSE if fabric.global_rank == last else 0.0

    report = loop.report(pause_in_backward=pause)
    assert report.diagnosis.startswith(f"rank {last} is") and "computes for longer" in report.diagnosis, report
    assert report.ranks[0].waiting > report.ranks[0].compute, report

    loop.samples.pause = pause
    report = loop.report(backward=torch.Tensor.backward)
    assert report.diagnosis.startswith(f"rank {last} is") and "waits for data" in report.diagnosis, report
    for usage in report.ranks:
        assert usage.data + usage.compute + usage.waiting + usage.saving == pytest.approx(1)
        assert usage.batches == STEPS and usage.peak_memory > 0


@pytest.mark.slow
@on_ranks(["single", "ddp2", "cuda"])
def test_a_slow_loader_a_slow_disk_and_a_healthy_job(fabric, tmp_path):
    loop, state = Loop(fabric), {"slow": SlowToSave()}
    assert loop.report(pause=PAUSE).diagnosis.startswith("Nothing stands out")

    loop.run()
    fabric.save(tmp_path / "last.ckpt", state)
    assert fabric.report().diagnosis.startswith("Saving takes")

    fabric.load(tmp_path / "last.ckpt", state)
    loop.samples.pause = PAUSE
    loop.run()
    report = fabric.report()
    assert report.diagnosis.startswith("The job waits for data") and report.ranks[0].saving == 0


def test_a_thread_that_prefetches_is_not_the_loop_waiting():
    loop = Loop(Fabric(accelerator="cpu"))
    loop.fabric.report()
    thread = threading.Thread(target=next, args=[loop.batches])
    thread.start()
    thread.join()
    assert loop.fabric.report().ranks[0].data == 0


def test_whole_passes_are_counted_and_so_is_a_copy_of_a_loader():
    fabric = Fabric(accelerator="cpu")
    loader = fabric.setup_dataloader(DataLoader(range(3)))
    fabric.report()
    assert len([*copy.deepcopy(loader), *loader]) == fabric.report().ranks[0].batches == 6


def test_a_report_can_be_logged(tmp_path):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger(tmp_path))
    assert dict(fabric.report()) == {}
    report = Loop(fabric).report()
    fabric.log_dict(report, step=3)
    fabric.logger.save()
    with open(f"{fabric.logger.log_dir}/metrics.csv") as file:
        (row,) = csv.DictReader(file)
    assert {name: float(value) for name, value in row.items()} == {**report, "step": 3}


@on_ranks(["cuda", "cuda-ddp2", "cuda-zero2", "cuda-fsdp2"])
def test_measuring_never_makes_the_host_wait(fabric):
    loop = Loop(fabric)
    fabric.report()
    with host_waits() as waits:
        loop.run()
    assert waits == [] and fabric.report().ranks[0].batches == STEPS


@on_ranks(["ddp2", "ddp2-gloo", "fsdp2"])
def test_waits_are_labelled_in_the_profiler_and_only_there(fabric, tmp_path):
    loop = Loop(fabric)

    def work():
        loop.run(steps=1)
        fabric.all_reduce(1.0)
        fabric.barrier()
        fabric.save(tmp_path / "last.ckpt", {"model": loop.model})

    with mock.patch.object(spans, "record_function", side_effect=AssertionError):
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    assert {event.name for event in profile.events()} >= {
        "fabric.loader: waiting for data",
        "fabric.backward: waiting for ranks",
        "fabric.all_reduce: waiting for ranks",
        "fabric.barrier: waiting for ranks",
        "fabric.save: saving",
    }
