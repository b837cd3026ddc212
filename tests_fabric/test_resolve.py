"""Which devices a Fabric takes inside a job."""

import os
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from fabric import Fabric
from fabric._cli.run import run
from fabric._core.config.settings import LAUNCHER_DEVICE_MASK, Config, device_mask
from fabric.accelerators import CPUAccelerator
from fabric.errors import ConfigError
from fabric.plugins import Precision
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import command, on_ranks

LAUNCHERS = {
    "srun": "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=4",
    "torchrun": "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4",
    "torchrun --virtual-local-rank": "RANK=1 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4",
    "mpirun": "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4",
}


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_visible_gpu_for_each_process(launcher, environment, monkeypatch):
    environment.update(pair.split("=") for pair in LAUNCHERS[launcher].split())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    fabric = Fabric(accelerator="cuda")
    assert (fabric.device, fabric.global_rank, fabric.world_size) == (torch.device("cuda", 0), 1, 4)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ConfigError, match="has 2 cuda device"):
        Fabric(accelerator="cuda")


def test_fabric_run_does_not_put_two_ranks_on_a_machines_only_gpu(environment, monkeypatch):
    environment.update(RANK="1", WORLD_SIZE="2", FABRIC_LAUNCHER="fabric run", CUDA_VISIBLE_DEVICES="0")
    environment[LAUNCHER_DEVICE_MASK] = device_mask()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match="has 1 cuda device"):
        Fabric(accelerator="cuda")


OWN_GPU = """
import os
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
import torch
from fabric import Fabric

fabric = Fabric()
total = fabric.all_reduce(torch.ones((), device=fabric.device), reduce_op="sum")
fabric.print(fabric.gather([str(fabric.device)]), total.item())
second = Fabric(accelerator="cpu")
fabric.print(second.device, second.world_size, second.strategy.precision.precision)
"""


@pytest.mark.cuda
def test_ranks_that_hide_the_other_gpus_and_a_cpu_fabric_beside_them(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (tmp_path / "own.py").write_text(OWN_GPU)
    options = ["--accelerator", "cuda", "--devices", "0,1", "--precision", "16-mixed"]
    done = command("run", *options, "own.py", cwd=tmp_path, timeout=200)
    assert done.stdout.splitlines() == ["['cuda:0', 'cuda:0'] 2.0", "cpu 2 32-true"], done.stderr


@on_ranks(["cuda-ddp2"])
def test_a_cpu_fabric_in_a_gpu_job_has_all_ranks_or_one(fabric):
    fabric.barrier()
    alone, together = Fabric(accelerator="cpu", devices=1), Fabric(accelerator="cpu", strategy=DDPStrategy())
    assert (alone.world_size, together.world_size, together.global_rank) == (1, 2, fabric.global_rank)
    assert alone.setup(nn.Linear(1, 1)).weight.is_cpu and together.device.type == "cpu"


def test_an_accelerator_object_must_be_what_the_command_line_names(environment):
    environment.update(Config(accelerator="tpu").environment(), RANK="0", WORLD_SIZE="1", FABRIC_LAUNCHER="fabric run")
    with pytest.raises(ConfigError, match="accelerator='cpu'.*--accelerator tpu"):
        Fabric(accelerator=CPUAccelerator())


def test_a_precision_plugin_is_used_as_it_is():
    class Own(Precision):
        pass

    plugin = Own("bf16-mixed")
    assert Fabric(accelerator="cpu", plugins=plugin, precision="bf16").strategy.precision is plugin


@pytest.mark.parametrize("variables", ["WORLD_SIZE=4", "WORLD_SIZE=2 NODE_RANK=1", "WORLD_SIZE=2 LOCAL_RANK=0"])
def test_a_world_size_without_a_rank_is_refused(variables, environment):
    environment.update(pair.split("=") for pair in variables.split())
    with pytest.raises(ConfigError, match="WORLD_SIZE=. shows that .* unset WORLD_SIZE"):
        Fabric(accelerator="cpu", devices=2)


def test_a_world_size_may_count_the_ranks_or_machines_that_fabric_starts(environment):
    environment.update(WORLD_SIZE="2")
    assert Fabric(accelerator="cpu", devices=2).world_size == 2
    environment.update(NODE_RANK="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    fabric = Fabric(accelerator="cpu", devices=3, num_nodes=2)
    assert (fabric.world_size, fabric.global_rank) == (6, 3)


@pytest.mark.parametrize("variables", [LAUNCHERS["mpirun"], "WORLD_SIZE=4"])
def test_fabric_run_is_not_one_of_several_jobs_unless_it_is_told(variables, environment, tmp_path):
    environment.update(pair.split("=") for pair in variables.split())
    (tmp_path / "train.py").touch()
    result = CliRunner().invoke(run, ["--accelerator", "cpu", str(tmp_path / "train.py")])
    assert isinstance(result.exception, ConfigError) and "For separate jobs, give --num-nodes 1" in str(
        result.exception
    )
