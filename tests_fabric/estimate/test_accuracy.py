"""The estimate, beside the peak that the same script reaches on simulated GPUs."""

import re
from functools import partial

import pytest
import torch

from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.estimate import train
from tests_fabric.helpers.costs import device_memory
from tests_fabric.helpers.gpt import mesh_job
from tests_fabric.helpers.harness import Job, command

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]
NAMED = {
    "ddp": DDPStrategy,
    "zero": ZeROStrategy,
    "fsdp": FSDPStrategy,
    "fsdp_cpu_offload": partial(FSDPStrategy, cpu_offload=True),
}
AXES = ["replicate=2", "context=2", "tensor=2"]


def fused_attention(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """The simulator keeps all the scores, which a GPU does not. The CPU's fused kernel allocates what a GPU's does."""
    assert mask is None
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, scale=scale)[0]


def measure(fabric, *arguments):
    with torch.library._scoped_library("aten", "IMPL") as kernels, device_memory() as memory:
        kernels.impl("scaled_dot_product_attention", fused_attention, "AutogradCUDA")
        train.train(fabric, *arguments)
    return memory.peak


def ratios(strategies, ranks, precision, *arguments):
    """The estimated peak over the highest one that any rank reaches, by strategy."""
    options = ["--devices", ranks, "--precision", precision, *(f"--strategy={name}" for name in strategies)]
    done = command("estimate", *options, train.__file__, *arguments, timeout=600)
    assert done.returncode == 0, done.stderr
    peaks = re.findall(r"peak ([\d.,]+) ([KM])iB on each rank", done.stdout)
    found = {}
    for name, (number, unit) in zip(strategies, peaks, strict=True):
        job = Job(NAMED[name], ranks, "cuda") if name in NAMED else mesh_job(name, ranks, "cuda")
        measured = max(job.run(measure, *arguments, precision=precision))
        found[name] = float(number.replace(",", "")) * 2 ** (10 if unit == "K" else 20) / measured
    print(precision, *arguments, {name: round(ratio, 3) for name, ratio in found.items()})
    return found


@pytest.mark.parametrize(
    ("strategies", "ranks", "precision", "arguments"),
    [
        (["ddp", "zero", "fsdp", *AXES], 2, "bf16-mixed", ["gpt", 4]),
        (["ddp", "zero", "fsdp"], 3, "32-true", ["gpt", 1, "checkpoint"]),
        (["fsdp_cpu_offload", "context=2,tensor=2"], 4, "16-mixed", ["gpt", 2, "checkpoint"]),
        (["fsdp", "tensor=2"], 2, "bf16-mixed", ["llama", 8, "checkpoint"]),
    ],
    ids=["mixed", "three-ranks", "fp16", "llama"],
)
def test_a_dense_model_is_within_5_percent(strategies, ranks, precision, arguments):
    assert ratios(strategies, ranks, precision, *arguments) == pytest.approx(dict.fromkeys(strategies, 1), abs=0.05)


def test_a_mixture_of_experts_is_within_15_percent():
    strategies = ["expert=2"]
    assert ratios(strategies, 2, "bf16-mixed", "experts", 4) == pytest.approx(dict.fromkeys(strategies, 1), abs=0.15)
