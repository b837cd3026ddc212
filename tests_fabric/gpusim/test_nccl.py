"""The simulated NCCL refuses what NCCL refuses, and torch's DDP and FSDP train on it as the CPU does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests_fabric import gpusim
from tests_fabric.helpers.costs import Collective, collectives
from tests_fabric.helpers.harness import weights

pytestmark = pytest.mark.simulated


def _rank(rank, size, folder, scenario):
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(gpusim.BACKEND, f"file://{folder}/store", rank=rank, world_size=size)
    scenario(torch.device(gpusim.DEVICE_TYPE, rank), size)
    dist.destroy_process_group()


def launch(scenario, size, folder):
    torch.multiprocessing.start_processes(_rank, (size, folder, scenario), size, start_method="forkserver")


def _unsupported_tensors(device, size):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(TypeError, match="not supported"):
        dist.all_reduce(torch.ones(1, dtype=torch.int16, device=device))
    with pytest.raises(ValueError, match="BOR"):
        dist.all_reduce(torch.ones(1, device=device).int(), dist.ReduceOp.BOR)
    with pytest.raises(TypeError, match="boolean"):
        dist.all_reduce(torch.ones(1, device=device).bool(), dist.ReduceOp.AVG)
    for strided in (torch.ones(4, device=device)[::2], torch.ones(2, 3, device=device).T):
        with pytest.raises(ValueError, match="contiguous"):
            dist.all_reduce(strided)
    dist.all_reduce(torch.ones(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last))


def _sizes_that_differ(device, size):
    with pytest.raises(RuntimeError, match="would hang"):
        dist.all_reduce(torch.ones(1 + device.index, device=device))


def _read_before_waiting(device, size):
    x = torch.ones(1, device=device)
    work = dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match="without waiting"):
        x.item()
    work.wait()
    assert x.item() == size


def _objects(device, size):
    dist.barrier()
    dist.all_gather_object(everyone := [None] * size, device.index)
    assert everyone == list(range(size))


def test_it_refuses_the_tensors_that_nccl_does_not_support(tmp_path):
    launch(_unsupported_tensors, 2, tmp_path)


def test_it_refuses_sizes_that_differ_by_rank(tmp_path):
    launch(_sizes_that_differ, 2, tmp_path)


def test_it_refuses_to_read_a_result_before_the_wait(tmp_path):
    launch(_read_before_waiting, 2, tmp_path)


def test_it_has_barriers_and_gathers_objects(tmp_path):
    launch(_objects, 2, tmp_path)


def _train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(weights(model).values())


def _ddp_and_fsdp(device, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 2))
    batches = torch.randn(4, 6, 5)
    expected = _train(copy.deepcopy(model), batches)
    own_batches = batches.chunk(size, dim=1)[device.index].to(device)

    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(device))
    torch.testing.assert_close(_train(ddp, own_batches), expected)
    with collectives() as calls:
        ddp(own_batches[0]).sum().backward()
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    assert calls == [Collective("all_reduce", torch.float32, nbytes, size, device.type)]

    for module in (model[0], model[3], model):
        fully_shard(module)
    torch.testing.assert_close(_train(model, own_batches), expected)
    with collectives() as calls:
        model(own_batches[0]).sum().backward()
    assert sorted(call.name for call in calls) == ["all_gather"] * 5 + ["reduce_scatter"] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_ddp_and_fsdp_match_the_cpu(size, tmp_path):
    launch(_ddp_and_fsdp, size, tmp_path)


def _graph_and_barrier(device, size):
    torch.accelerator.set_device_index(2 + device.index)
    dist.barrier()
    assert torch._C._cuda_hasPrimaryContext(device.index)

    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    dist.all_reduce(torch.ones(1, device=device))
    graph.capture_end()
    with pytest.raises(dist.DistBackendError, match="CUDA graphs"):
        dist.destroy_process_group()


@pytest.mark.cuda
def test_a_first_barrier_guesses_its_gpu_and_a_graph_keeps_nccl_from_shutting_down(tmp_path):
    if torch.cuda.device_count() < 4:
        pytest.skip("too few GPUs")
    launch(_graph_and_barrier, 2, tmp_path)
