"""Inductor, CUDA graphs and a transformers model on a GPU, against plain PyTorch on the CPU. One GPU is enough.

Where two ranks share the GPU, they use gloo, in which `DTensor.full_tensor()` crashes on CUDA. So these tests compare
gradient norms and outputs, and gather no weights.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from fabric.strategies import MeshStrategy, ZeROStrategy
from tests_fabric import gpusim
from tests_fabric.helpers.gpt import batches, gpt, llama, logits_of, loss_of, sgd, train, trained_plainly
from tests_fabric.helpers.harness import JOBS, assert_close

pytestmark = pytest.mark.cuda
needs_a_real_gpu = pytest.mark.skipif(gpusim.IS_ACTIVE, reason="the simulator has neither inductor nor CUDA graphs")
STEPS = 4  # CUDA graphs warm up in one step, are recorded in the next, and are replayed from then on


def sharing_the_gpu(strategy, **options):
    return replace(JOBS["cuda-gloo2"], strategy=partial(strategy, process_group_backend="gloo", **options))


ON_ONE_GPU = {
    "single": JOBS["cuda"],
    "ddp": JOBS["cuda-nccl1"],
    "zero": sharing_the_gpu(ZeROStrategy),
    **{axis: sharing_the_gpu(MeshStrategy, **{axis: 2}) for axis in ("shard", "tensor", "context")},
}


@torch.no_grad()
def outputs(model, device):
    tokens, positions, _ = next(batches())
    return logits_of(model, tokens.to(device), positions.to(device)).cpu()


def plain_results(model):
    norms, _ = trained_plainly(model, batches(STEPS))
    return norms, outputs(model, "cpu")


def results(fabric, model, compile_options=None):
    model, optimizer = fabric.setup(model, sgd(model))
    trained = model if compile_options is None else torch.compile(model, **compile_options)
    return train(fabric, trained, optimizer, batches(STEPS)), outputs(model, fabric.device)


def results_under_cuda_graphs(fabric):
    from torch._inductor.cudagraph_trees import get_manager

    found = results(fabric, gpt(), {"mode": "reduce-overhead"})
    manager = get_manager(fabric.device.index, create_if_none_exists=False)
    assert manager is not None and any(manager.roots.values()), "no CUDA graph was recorded"
    return found


def check(job, scenario, expected):
    for found in job.run(scenario):
        assert_close(found, expected, tolerance=1e-3)


@pytest.mark.parametrize("name", ["single", "zero", "shard", "tensor", "context"])
def test_a_transformers_model(name):
    expected = plain_results(llama())  # this skips where transformers is not installed
    check(ON_ONE_GPU[name], lambda fabric: results(fabric, llama()), expected)


@needs_a_real_gpu
@pytest.mark.parametrize("name", ["single", "ddp", "shard", "tensor", "context"])
def test_inductor(name):
    check(ON_ONE_GPU[name], lambda fabric: results(fabric, gpt(), {"backend": "inductor"}), plain_results(gpt()))


@needs_a_real_gpu
@pytest.mark.parametrize("name", ["single", "ddp", "context"])
def test_inductors_cuda_graphs(name):
    check(ON_ONE_GPU[name], results_under_cuda_graphs, plain_results(gpt()))


@needs_a_real_gpu
def test_a_whole_step_in_a_cuda_graph():
    def take_steps(fabric):
        model = gpt()
        model, optimizer = fabric.setup(model, sgd(model))
        tokens, positions, labels = fabric.to_device(batch)

        def step():
            optimizer.zero_grad()
            fabric.backward(loss_of(logits_of(model, tokens, positions), labels))
            optimizer.step()

        side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            step()
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph):  # this records a step, and does not take it
            step()
        for _ in range(STEPS - 1):
            graph.replay()
        return outputs(model, fabric.device)

    batch, plain = next(batches()), gpt()
    optimizer = sgd(plain)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(logits_of(plain, *batch[:2]), batch[2]).backward()
        optimizer.step()
    check(JOBS["cuda"], take_steps, outputs(plain, "cpu"))
