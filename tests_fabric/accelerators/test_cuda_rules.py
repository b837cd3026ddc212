"""Rules of CUDA and NCCL that the CPU does not have: forks, pinned memory, 16-bit factors and the end of a job."""

import gc
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric._comm.join import nccl
from fabric.loggers import CSVLogger
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.costs import host_waits
from tests_fabric.helpers.harness import Job, assert_same, on_ranks, weights


def _collect_garbage(rows):
    gc.collect()
    return rows


@on_ranks(["cuda"])
def test_a_loader_worker_frees_nothing_that_its_parents_streams_have_used(fabric, tmp_path):
    gc.collect()
    gc.disable()
    try:
        cycle = list(fabric.setup_dataloader(DataLoader(range(4), batch_size=2)))
        memory = StorageWeakRef(cycle[0].untyped_storage())
        other = Fabric(accelerator="cuda", devices=1, loggers=CSVLogger(tmp_path))
        other.save(tmp_path / "a", {"batch": cycle[0]}, blocking=False).result()
        cycle += [cycle, other.accelerator.to_host_async(cycle[1]), other]
        del cycle, other
        plain = DataLoader(range(2), num_workers=1, collate_fn=_collect_garbage, multiprocessing_context="fork")
        assert list(plain) == [[0], [1]]
    finally:
        gc.enable()
    gc.collect()
    assert memory.expired()


@pytest.mark.simulated
@pytest.mark.parametrize(("count", "size"), [(24, 2**18 + 1), (1, 2**21 + 1)])
@on_ranks(["cuda"])
def test_a_background_save_pins_little_more_than_the_state(fabric, count, size, tmp_path):
    state = {f"t{index}": torch.full((size,), float(index), device=fabric.device) for index in range(count)}
    state |= {"step": torch.tensor(3, device=fabric.device), "none": torch.ones(0, 2, device=fabric.device)}
    state["flags"] = torch.ones(3, 5, dtype=torch.bool, device=fabric.device).T
    gc.collect()
    before, needed = torch.ops.gpusim.pinned_bytes(), 4 * count * size
    for saved in (state, {"t0": state["t0"][:99]}, state):
        fabric.save(tmp_path / "a", saved, blocking=False).result()
        assert torch.ops.gpusim.pinned_bytes() - before <= 1.125 * needed + 2**20
        assert_same(fabric.load(tmp_path / "a"), saved)
    assert count == 1 or torch.ops.gpusim.pinned_bytes() - before >= needed
    assert (tmp_path / "a").stat().st_size < 1.01 * needed


class TakesScaler(torch.optim.Optimizer):
    """As apex's optimizers do, it assumes that nothing has overflowed unless it is given a scaler."""

    _step_supports_amp_scaling = True

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None, grad_scaler=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.1)


class PassesArgumentsOn(TakesScaler):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


class Shrinks(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, fused=True)

    @torch.no_grad()
    def step(self):
        torch._foreach_mul_(self.param_groups[0]["params"], 0.5)
        super().step()


class OnlyFused(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, fused=True)


@pytest.mark.parametrize("kind", [TakesScaler, PassesArgumentsOn, Shrinks, OnlyFused])
@on_ranks(["cuda"], precision="16-mixed")
def test_an_overflowed_step_changes_no_weight(fabric, kind):
    model = nn.Linear(2, 1).to(fabric.device)
    model, optimizer = fabric.setup(model, kind(model.parameters()))
    before = weights(model)
    for factor, overflows in ((1e9, True), (1e-3, False)):
        optimizer.zero_grad()
        fabric.backward(model(torch.ones(2, device=fabric.device)).sum() * factor)
        with host_waits() as waits:
            optimizer.step()
        assert optimizer.step_was_skipped == overflows == weights(model)["weight"].equal(before["weight"])
    assert kind is not OnlyFused or not waits


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("create_graph", [False, True])
@on_ranks(["single", "cuda"], precision="16-true")
def test_a_loss_scale_that_fp16_cannot_hold_skips_no_good_step(fabric, create_graph):
    model = nn.Linear(2, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            loss = model(torch.ones(2, device=fabric.device)).float().square().sum() * 1e-3
            fabric.backward(loss, create_graph=create_graph)
        optimizer.step()
        assert not optimizer.step_was_skipped


_GLOBALS = []


def _barrier_and_exit(fabric):
    dist.barrier()
    assert [index for index in range(4) if torch._C._cuda_hasPrimaryContext(index)] == [fabric.device.index]
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(1, device=fabric.device)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        dist.all_reduce(ones)
        graph.capture_end()
    _GLOBALS.append(graph)


@pytest.mark.cuda
def test_a_barrier_uses_the_ranks_gpu_and_a_graph_does_not_hold_up_the_exit():
    assert Job(DDPStrategy, 2, "cuda", [2, 3]).run(_barrier_and_exit) == [None, None]


@on_ranks(["cuda"])
def test_the_wait_for_nccl_to_shut_down_has_a_limit(fabric):
    release, started = threading.Event(), time.monotonic()
    with mock.patch.object(nccl, "_PATIENCE", 0.1), mock.patch.object(dist, "destroy_process_group", release.wait):
        nccl.destroy_groups_at_exit([fabric.device])
    release.set()
    assert time.monotonic() - started < nccl._PATIENCE
