"""One accelerator serves every `torch.accelerator` device. The simulator stands in for an NPU and for a TPU."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric.accelerators import CPUAccelerator, MPSAccelerator, accelerator_named
from fabric.errors import ConfigError, NonFiniteError
from fabric.strategies import SingleDeviceStrategy
from tests_fabric.helpers.costs import host_waits
from tests_fabric.helpers.harness import command, on_ranks

OTHER_DEVICES = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("npu", "tpu")]


@pytest.mark.parametrize("name", OTHER_DEVICES)
def test_it_is_found_and_can_be_named(name):
    assert Fabric().device == Fabric(accelerator=f" {name.upper()}").device == torch.device(name, 0)
    assert Fabric(strategy=SingleDeviceStrategy(f"{name}:1")).device == torch.device(name, 1)
    assert Fabric().accelerator.backend == torch.distributed.get_default_backend_for_device(name)
    with pytest.raises(ConfigError, match=f"is not known.*Choose from: .*{name}"):
        Fabric(accelerator=f"{name}s")


@pytest.mark.parametrize("name", OTHER_DEVICES)
def test_the_command_takes_its_name(name, tmp_path):
    (tmp_path / "show.py").write_text("from fabric import Fabric\nf = Fabric()\nf.print(f.gather([str(f.device)]))")
    done = command("run", "--accelerator", name, "--devices", "0,2", "show.py", cwd=tmp_path, timeout=200)
    assert f"['{name}:0', '{name}:2']" in done.stdout, done.stderr


@pytest.mark.npu
def test_doctor_knows_it(tmp_path):
    done = command("doctor", cwd=tmp_path, timeout=200)
    assert " x npu (npu, " in done.stdout and " ms on npu" in done.stdout, done.stdout + done.stderr


def test_a_device_that_is_not_registered_says_what_to_install():
    with pytest.raises(ConfigError, match="'xpu'.*Intel"):
        Fabric(accelerator="xpu")
    with pytest.raises(ConfigError, match="'meta' is not known"):
        Fabric(strategy=SingleDeviceStrategy("meta"))


@on_ranks(["npu-ddp2", "npu-zero3", "npu-fsdp2", "tpu-ddp2", "tpu-fsdp2"])
def test_it_trains_without_host_waits_and_resumes_its_random_state(fabric, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))
    plain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))
    plain.load_state_dict(model.state_dict())
    data = torch.randn(12 * fabric.world_size, 6)
    plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for x in data.split(2 * fabric.world_size):
        plain_optimizer.zero_grad()
        plain(x).square().mean().backward()
        plain_optimizer.step()

    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    batches = iter(fabric.setup_dataloader(DataLoader(data, batch_size=2)))
    for step in range(6):
        with host_waits() as waits:
            optimizer.zero_grad()
            fabric.backward(model(next(batches)).square().mean())
            optimizer.step()
        assert step < 3 or not waits
    torch.testing.assert_close(model(data.to(fabric.device)).cpu(), plain(data))

    fabric.save(tmp_path / "state", {"model": model, "optimizer": optimizer})
    expected = torch.rand(3, device=fabric.device)
    fabric.load(tmp_path / "state", {"model": model, "optimizer": optimizer})
    assert torch.equal(torch.rand(3, device=fabric.device), expected)


@pytest.mark.tpu
def test_torch_tpu_prepares_the_launch_and_binds_each_rank(monkeypatch):
    launches = []
    launcher = SimpleNamespace(set_tpu_launch_env=lambda **options: launches.append(options))
    monkeypatch.setattr(torch.tpu, "distributed", launcher, raising=False)
    fabric = Fabric(devices=4, strategy="ddp_spawn")
    assert (fabric.accelerator.name, fabric.accelerator.backend) == ("tpu", "tpu_dist")
    monkeypatch.setattr(fabric.strategy, "spawn", lambda task: launches.append("ranks start"))
    fabric.launch(print)
    assert launches == [{"nnodes": 1, "nproc_per_node": 4}, "ranks start"]

    monkeypatch.setattr(torch.tpu, "device_count", lambda: 1)  # as the runtime answers in a rank
    assert accelerator_named("tpu").select(torch.device("tpu", 3)).type == "tpu"


def test_two_processes_on_a_mac_need_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with (
        mock.patch.dict(os.environ, RANK="1", WORLD_SIZE="2"),
        pytest.raises(ConfigError, match="add `--accelerator cpu`"),
    ):
        Fabric(accelerator="mps")


class NotOnTheCPU(torch.Tensor):
    is_cpu = False


class WithoutEvents(CPUAccelerator):
    """Overrides the method by its name in version 0.1."""

    def to_host_async(self, tensor):
        return MPSAccelerator().to_host_async(tensor.as_subclass(NotOnTheCPU))


def test_a_device_without_events_delivers_values_one_step_late():
    steps = []
    logger = SimpleNamespace(log_metrics=lambda metrics, step: steps.append(step))
    fabric = Fabric(accelerator=WithoutEvents(), loggers=logger)
    for step in range(5):
        fabric.log_dict({name: torch.ones(()).as_subclass(NotOnTheCPU) for name in "abc"}, step)
        assert steps == list(range(step))

    model = nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0))
    with pytest.raises(NonFiniteError):
        for step in range(100):
            optimizer.zero_grad()
            fabric.backward(model(torch.tensor([float("nan") if step == 50 else 1.0])).sum())
            fabric.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
    assert step == 51
