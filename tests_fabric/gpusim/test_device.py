"""The simulated device behaves like a GPU, and catches the mistakes that it claims to catch."""

import faulthandler
import gc
import io
import os
import resource
import signal

import pytest
import torch
from torch import nn

from tests_fabric import gpusim
from tests_fabric.helpers.costs import device_memory, host_waits
from tests_fabric.helpers.harness import python

pytestmark = pytest.mark.simulated
GPU = f"{gpusim.DEVICE_TYPE}:0"


def test_it_is_not_the_cpu():
    x = torch.arange(3.0, device=GPU)
    assert torch.accelerator.current_accelerator().type == x.device.type != "cpu"
    assert (x + torch.tensor(1.0)).tolist() == [1, 2, 3]
    for other in (torch.ones(3), torch.ones(3, device=f"{gpusim.DEVICE_TYPE}:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
        with pytest.raises(RuntimeError, match="same device"):
            torch.dot(x, other)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert torch.empty(2, device=GPU).isnan().all()
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).device == x.device


WAITING_CALLS = {
    "item": lambda x: x.sum().item(),
    "cpu": lambda x: x.cpu(),
    "bool": lambda x: bool(x[0]),
    "mask": lambda x: x[x > 0],
    "tolist": lambda x: x.tolist(),
    "tensor": lambda x: torch.tensor(1.0, device=GPU),
    "synchronize": lambda x: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("name", WAITING_CALLS)
def test_host_waits_are_counted(name):
    x = torch.ones(3, device=GPU)
    with host_waits() as waits:
        (x * 2).sum().to("cpu", non_blocking=True)
        torch.ones(2).pin_memory().to(GPU, non_blocking=True)
        assert not waits
        WAITING_CALLS[name](x)
    assert len(waits) == 1 and waits[0].startswith(__file__)


def test_peak_memory_is_counted():
    kept = torch.ones(1000, device=GPU)
    with device_memory() as memory:
        for _ in range(3):
            torch.ones(500, device=GPU)
    assert memory.start >= kept.nbytes and memory.growth == 2000


def test_a_missing_wait_is_an_error():
    with (side := torch.Stream(GPU)):
        x = torch.ones(3, device=GPU)
    with pytest.raises(RuntimeError, match="without waiting"):
        x + 1
    torch.accelerator.current_stream().wait_stream(side)
    assert (x + 1).tolist() == [2, 2, 2]


@pytest.mark.parametrize("recorded", [False, True])
def test_a_missing_record_stream_is_an_error(recorded):
    with (side := torch.Stream(GPU)):
        x = torch.ones(3, device=GPU)
    torch.accelerator.current_stream().wait_stream(side)
    x + 1
    if recorded:
        x.record_stream(torch.accelerator.current_stream())
    del x
    with side:
        if recorded:
            assert torch.ones(3, device=GPU).tolist() == [1, 1, 1]
        else:
            with pytest.raises(RuntimeError, match="record_stream"):
                torch.ones(3, device=GPU)


def test_pinned_memory_is_not_ready_until_the_host_waits():
    copied = torch.ones(3, device=GPU).to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert copied.is_pinned() and not event.query() and copied.isnan().all()
    event.synchronize()
    assert copied.tolist() == [1, 1, 1]


def test_writing_to_pinned_memory_during_a_copy_is_an_error():
    pinned = torch.ones(3).pin_memory()
    pinned.to(GPU, non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="pinned memory"):
        torch.accelerator.synchronize()


def test_pinned_blocks_are_rounded_up_to_a_power_of_two():
    gc.collect()
    before = torch.ops.gpusim.pinned_bytes()
    pinned = torch.empty(1025, dtype=torch.uint8, pin_memory=True)
    assert torch.ops.gpusim.pinned_bytes() - before == 2048 > pinned.nbytes


def test_a_factor_on_the_device_is_rounded_to_the_tensors_dtype():
    small, factor = torch.full((2,), 2.0**-10, dtype=torch.float16, device=GPU), torch.tensor(2.0**16)
    assert (small * factor).tolist() == [64, 64] and (small * factor.to(GPU)).isinf().all()
    torch._foreach_mul_([small], factor.to(GPU))
    assert small.isinf().all()


def _status_of_child_that_frees(holder):
    if not (child := os.fork()):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        holder.clear()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_aborts_if_it_frees_what_another_stream_has_used():
    holder = [torch.ones(3, device=GPU)]
    assert _status_of_child_that_frees(holder) == 0
    holder[0].record_stream(torch.Stream(GPU))
    assert _status_of_child_that_frees(holder) == -signal.SIGABRT
    holder = [torch.ones(3, device=GPU).to("cpu", non_blocking=True)]
    torch.accelerator.synchronize()
    assert _status_of_child_that_frees(holder) == -signal.SIGABRT


def test_it_has_a_generator_of_its_own():
    def draw():
        return nn.functional.dropout(torch.rand(99, device=GPU))

    module = torch.get_device_module(GPU)
    host_state, device_state = torch.get_rng_state(), module.get_rng_state(GPU)
    first, second = draw(), draw()
    module.set_rng_state(device_state, GPU)
    assert draw().equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(host_state)


def test_autocast_and_the_scaler():
    model = nn.Linear(4, 4).to(GPU)
    scaler = torch.amp.GradScaler(gpusim.DEVICE_TYPE, init_scale=2.0**30)
    with torch.autocast(gpusim.DEVICE_TYPE, torch.float16):
        out = model(torch.ones(2, 4, device=GPU))
        loss = nn.functional.cross_entropy(out, torch.zeros(2, dtype=torch.long, device=GPU))
    scaler.scale(loss).backward()
    scaler.step(torch.optim.AdamW(model.parameters()))
    scaler.update()
    assert out.dtype == torch.float16 and scaler.get_scale() == 2.0**29


FORK_AFTER = """
import os, torch

def fork_and(work):
    if not os.fork():
        try:
            work()
            print("works", flush=True)
        except RuntimeError as error:
            print(str(error).splitlines()[0], flush=True)
        os._exit(0)
    os.wait()

def use_gpu():
    torch.ones(1, device="cuda")

def backward():
    torch.ones(1, requires_grad=True).backward()

torch.cuda.device_count()
fork_and(use_gpu)
fork_and(backward)
torch.cuda.is_available()
fork_and(use_gpu)
backward()
fork_and(backward)
"""


@pytest.mark.cuda
def test_what_spoils_a_fork():
    """Counting the GPUs does not. Asking whether CUDA is available does, and so does a backward on the CPU."""
    result = python("-c", FORK_AFTER)
    assert result.returncode == 0, result.stderr
    *before, after_asking, after_backward = result.stdout.splitlines()
    assert before == ["works", "works"]
    assert "Cannot re-initialize CUDA in forked subprocess" in after_asking
    assert "Unable to handle autograd's threading" in after_backward
