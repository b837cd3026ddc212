"""Running a scenario on real ranks, under any strategy, and the models that the scenarios train.

A strategy or transport joins the contract suites by a line in JOBS and its name in the lists below that.
XLA and Horovod need environments of their own, so their jobs are in the lists only if TEST_RUNTIME names them.

Each CPU job also exists on GPUs, under the device type's name: "cuda-fsdp3", "npu-ddp2", "tpu-zero2". A test skips
where there are too few such devices. With `pytest --on-gpus`, the CPU jobs themselves run on the GPUs.
"""

import functools
import importlib
import inspect
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.strategies import (
    DDPStrategy,
    FSDPStrategy,
    HorovodStrategy,
    ModelParallelStrategy,
    SlowMoStrategy,
    XLAFSDPStrategy,
    XLAStrategy,
    ZeROStrategy,
)
from tests_fabric import gpusim
from tests_fabric.helpers import fork_server

ROOT = Path(__file__).parents[2]
GLOO = {"FABRIC_SHARED_MEMORY": "0"}
RUNTIME = os.environ.get("TEST_RUNTIME")
GPU_TYPES = ("cuda", "npu", "tpu")
"""Each is also a pytest marker. The last two exist only on the simulator."""
_SEEDING = threading.RLock()


def gpu_count(device_type=gpusim.DEVICE_TYPE):
    """How many GPUs of this type, real or simulated, the tests can use."""
    return getattr(torch, device_type).device_count() if device_type == gpusim.DEVICE_TYPE else 0


def on_gpus():
    """True under `pytest --on-gpus`, in the ranks too."""
    return "TEST_ON_GPUS" in os.environ


@dataclass(frozen=True)
class Job:
    """A way to run: `strategy` takes `start_method`, and None means this very process."""

    strategy: Callable | None = None
    ranks: int = 1
    accelerator: str = "cpu"
    devices: list | None = None
    env: dict = field(default_factory=dict)
    runtime: str | None = None
    """The folder whose runtime.py starts it, if it needs XLA or Horovod."""

    def run(self, scenario, *args, precision=None, **kwargs):
        """Call `scenario(fabric, *args, **kwargs)` on each rank, and return the list of their results."""
        accelerator = gpusim.DEVICE_TYPE if self.accelerator == "cpu" and on_gpus() else self.accelerator
        needed = max(self.devices) + 1 if self.devices else self.ranks
        if accelerator in GPU_TYPES and gpu_count(accelerator) < needed:
            pytest.skip(f"needs {needed} {accelerator} devices")
        options = {"accelerator": accelerator, "devices": self.devices or self.ranks, "precision": precision}
        call = partial(_on_rank, partial(_with, scenario, args, kwargs))
        if self.runtime:
            results = importlib.import_module(f"tests_fabric.{self.runtime}.runtime").run(self, call, precision)
            return [pickle.loads(result) for result in results]
        if self.strategy is None:
            return [scenario(Fabric(**options), *args, **kwargs)]
        with mock.patch.dict(os.environ, self.env):
            return [pickle.loads(result) for result in self._launch(call, options)]

    def _launch(self, call, options):
        if not gpu_count():
            return Fabric(strategy=self.strategy(start_method="fork"), **options).launch(call)
        fabric = Fabric(strategy=self.strategy(start_method="spawn"), **options)
        with fork_server.instead_of_spawn():
            return fabric.launch(fork_server.WithEnvironment(call))


def _with(scenario, args, kwargs, fabric):
    return scenario(fabric, *args, **kwargs)


def _on_rank(scenario, fabric):
    result = pickle.dumps(scenario(fabric))
    return fabric.strategy.comm.gather([result])  # of every process, tensor partners too


def split_blocks(model, mesh, shard=False):
    """Tensor parallelism for every Block of a model, and with `shard` FSDP over the other axis."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in [module for module in model.modules() if isinstance(module, Block)]:
        parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if shard:
            fully_shard(block, mesh=mesh["data_parallel"])
    return fully_shard(model, mesh=mesh["data_parallel"]) if shard else model


def _tensor_parallel(data, shard=False):
    return partial(ModelParallelStrategy, partial(split_blocks, shard=shard), data, 2)


JOBS = {
    "single": Job(),
    "ddp2": Job(DDPStrategy, 2),
    "ddp3": Job(DDPStrategy, 3),
    "ddp2-gloo": Job(DDPStrategy, 2, env=GLOO),
    "ddp3-gloo": Job(DDPStrategy, 3, env=GLOO),
    "ddp3-flat": Job(partial(DDPStrategy, overlap=False), 3),
    "ddp2-find-unused": Job(partial(DDPStrategy, find_unused_parameters=True), 2),
    "zero2": Job(ZeROStrategy, 2),
    "zero3": Job(ZeROStrategy, 3),
    "fsdp1": Job(FSDPStrategy, 1),
    "fsdp2": Job(FSDPStrategy, 2),
    "fsdp3": Job(FSDPStrategy, 3),
    "fsdp2-full": Job(partial(FSDPStrategy, state_dict_type="full"), 2),
    "fsdp2-unsharded": Job(partial(FSDPStrategy, accumulate_unsharded=True), 2),
    "hybrid2x2": Job(partial(FSDPStrategy, sharding_strategy="HYBRID_SHARD", device_mesh=(2, 2)), 4),
    "tp2": Job(_tensor_parallel(1), 2),
    "tp2x2": Job(_tensor_parallel(2), 4),
    "tp2x2-fsdp": Job(_tensor_parallel(2, shard=True), 4),
    "slowmo2": Job(partial(SlowMoStrategy, period=3, nprocs_per_node=1), 2),
    # With all ranks in one group and no slow momentum, SlowMo must be plain data parallelism.
    "slowmo2-joined": Job(partial(SlowMoStrategy, period=2, momentum=0, nprocs_per_node=2), 2),
}
JOBS |= {f"{gpu}-{name}": replace(job, accelerator=gpu) for gpu in GPU_TYPES for name, job in JOBS.items()}
JOBS |= {gpu: Job(accelerator=gpu) for gpu in GPU_TYPES}
JOBS |= {
    "cuda-nccl1": Job(DDPStrategy, 1, "cuda"),
    "cuda-gloo2": Job(partial(DDPStrategy, process_group_backend="gloo"), 2, "cuda", [0, 0]),
    "xla": Job(accelerator="xla", runtime="xla"),
    "xla4": Job(XLAStrategy, 4, "xla", runtime="xla"),
    "xla-fsdp": Job(XLAFSDPStrategy, 1, "xla", [0, 1, 2, 3], runtime="xla"),
    "horovod2": Job(HorovodStrategy, 2, runtime="horovod"),
    "horovod3": Job(HorovodStrategy, 3, runtime="horovod"),
}
XLA = ["xla", "xla4"] if RUNTIME == "xla" else []
XLA_FSDP = ["xla-fsdp"] if RUNTIME == "xla" else []
HOROVOD = ["horovod2", "horovod3"] if RUNTIME == "horovod" else []
CUDA = ["cuda", "cuda-nccl1", "cuda-gloo2"]
TRANSPORTS = ["single", "ddp2", "ddp3", "ddp2-gloo", "ddp3-gloo", *CUDA, *XLA, *XLA_FSDP, *HOROVOD]
REPLICATED = ["single", "ddp2", "ddp3-gloo", "ddp3-flat", "zero3", "slowmo2-joined", *CUDA, *XLA, *HOROVOD]
SHARDED = ["fsdp3", "fsdp2-unsharded", "hybrid2x2", "tp2", "tp2x2", "tp2x2-fsdp", "cuda-fsdp1", *XLA_FSDP]
STRATEGIES = [*REPLICATED, *SHARDED]


def jobs(names):
    """Parametrize a test's `job` argument."""
    return pytest.mark.parametrize("job", [pytest.param(JOBS[name], id=name, marks=_marks(name)) for name in names])


def _marks(name):
    accelerator = JOBS[name].accelerator
    return [getattr(pytest.mark, accelerator)] if accelerator in GPU_TYPES else []


def on_ranks(names, precision=None):
    """Make `def test(fabric, ...)` run on every rank of each job. A `precision` argument also sets the Fabric's."""

    def decorate(body):
        @jobs(names)
        @functools.wraps(body)
        def test(job, **kwargs):
            job.run(_Body(body), kwargs, precision=kwargs.get("precision", precision))

        _, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature(
            [inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD), *others]
        )
        return test

    return decorate


class _Body:
    """A decorated test's body, in a form that a spawned rank can find."""

    def __init__(self, body):
        self.module, self.name = body.__module__, body.__name__

    def __call__(self, fabric, kwargs):
        getattr(importlib.import_module(self.module), self.name).__wrapped__(fabric, **kwargs)


def python(*args, cwd=None, env=None, timeout=120):
    """Run Python on this checkout, whether or not it is installed."""
    path = os.environ["PYTHONPATH"] if gpusim.IS_ACTIVE else str(ROOT)  # the simulator's path has ROOT in it
    env = {**os.environ, "PYTHONPATH": path, **(env or {})}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)


def command(*args, **options):
    """Run the `fabric` command."""
    return python("-m", "fabric", *args, **options)


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(torch.tanh(self.up(x))))


class TinyLM(nn.Module):
    """Has tied weights, a frozen layer, repeated blocks, and sizes that three ranks do not divide."""

    def __init__(self, dropout=0.0, vocabulary=11, width=8):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.blocks = nn.ModuleList([Block(width, dropout), Block(width, dropout)])
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@contextmanager
def seeded(seed):
    """Build something from a seed, even where ranks are threads that share torch's generator."""
    with _SEEDING:
        torch.manual_seed(seed)
        yield


def tiny_lm(seed=0, **options):
    with seeded(seed):
        return TinyLM(**options)


def token_batches(steps, rows=12, seed=1):
    """(tokens, targets) pairs, whose rows 1, 2, 3 or 4 ranks can share evenly."""
    generator = torch.Generator().manual_seed(seed)
    return [tuple(torch.randint(11, (2, rows, 5), generator=generator)) for _ in range(steps)]


def lm_loss(model, tokens, targets):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def share(fabric, batch):
    """This rank's rows of a global batch, on its device."""
    rank, ranks = fabric.strategy.data_rank, fabric.strategy.data_world_size
    return fabric.to_device([tensor.chunk(ranks)[rank] for tensor in batch])


def whole(tensor):
    """A plain CPU copy of a tensor that may be sharded."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # NCCL cannot gather offloaded shards
    return tensor.cpu().clone()


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_device=False)
