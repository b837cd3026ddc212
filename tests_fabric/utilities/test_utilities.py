import copy
import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import ConfigError
from fabric.plugins import Precision
from fabric.utilities import (
    AttributeDict,
    ThroughputMonitor,
    measure_flops,
    move_data_to_device,
    rank_zero_info,
    rank_zero_only,
    rank_zero_warn,
    suggested_max_num_workers,
)
from tests_fabric.helpers.harness import JOBS, command, on_ranks


def test_rank_zero_helpers(capfd):
    once = rank_zero_only(lambda: "ran", default="skipped")  # decorated before the ranks exist

    def scenario(fabric):
        rank_zero_info("hello from %s", fabric.global_rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rank_zero_warn("careful", category=FutureWarning)
        return once(), [(warning.category, warning.filename) for warning in caught]

    assert JOBS["ddp3"].run(scenario) == [("ran", [(FutureWarning, __file__)]), ("skipped", []), ("skipped", [])]
    assert [line for line in capfd.readouterr().err.splitlines() if "hello" in line] == ["hello from 0"]
    assert once() == "ran"


def test_rank_zero_only_needs_no_fabric(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "2")
        assert rank_zero_only(lambda: "ran")() is None


def test_attribute_dict_is_a_checkpoints_state(tmp_path):
    fabric = Fabric(accelerator="cpu")
    state = AttributeDict(model=nn.Linear(2, 2), step=1, best=AttributeDict(loss=0.5))
    state.step += 1
    fabric.save(tmp_path / "a.ckpt", state)
    fresh = AttributeDict(model=nn.Linear(2, 2), step=0, best=AttributeDict(loss=9.0))
    fabric.load(tmp_path / "a.ckpt", fresh)
    assert (fresh.step, fresh.best.loss) == (2, 0.5) and torch.equal(fresh.model.weight, state.model.weight)
    assert copy.deepcopy(fresh).best.loss == pickle.loads(pickle.dumps(fresh)).best.loss == 0.5
    del fresh.best
    with pytest.raises(AttributeError, match="no 'best'. It has: model, step"):
        del fresh.best


def test_move_data_to_device():
    moved = move_data_to_device(AttributeDict(x=[torch.ones(1)], name="a"), "meta")
    assert moved.x[0].is_meta and moved.name == "a"


def test_suggested_max_num_workers(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    assert [suggested_max_num_workers(ranks) for ranks in (1, 4, 32)] == [15, 3, 1]
    with pytest.raises(ConfigError, match="local_world_size=0"):
        suggested_max_num_workers(0)


def test_measure_flops_leaves_gradients_alone():
    model, x = nn.Linear(8, 4, bias=False), torch.ones(3, 8)
    model.weight.grad = torch.full((4, 8), 7.0)
    assert measure_flops(model, lambda: model(x)) == 2 * 3 * 8 * 4
    assert measure_flops(model, lambda: model(x), torch.sum) == 2 * 2 * 3 * 8 * 4
    assert (model.weight.grad == 7).all()


@on_ranks(["single", "ddp3", "tp2"])
def test_throughput_covers_the_window_and_the_job(fabric):
    monitor = ThroughputMonitor(fabric, available_flops=400, window_size=3)
    assert monitor.compute() == {}
    for step, time in enumerate([1, 9, 10, 11], 1):
        monitor.update(time=time, batches=step, samples=4 * step, lengths=32 * step, flops=100)
    ranks, shares = fabric.world_size, 3 if fabric.world_size == 3 else 1
    assert monitor.compute() == {
        **{"time": 11, "batches": 4, "samples": 16, "lengths": 128, "device/mfu": 0.25},
        **{"device/batches_per_sec": 1, "device/samples_per_sec": 4, "device/items_per_sec": 32},
        **{"batches_per_sec": shares, "samples_per_sec": 4 * shares, "items_per_sec": 32 * shares},
        **{"device/flops_per_sec": 100, "flops_per_sec": 100 * ranks},
    }


def test_throughput_logs_and_refuses_totals_that_fall():
    rows = []
    logger = SimpleNamespace(log_metrics=lambda metrics, step: rows.append((step, metrics.get("samples_per_sec"))))
    monitor = ThroughputMonitor(Fabric(accelerator="cpu", loggers=logger))
    for step in (1, 2):
        monitor.update(time=step, batches=step, samples=5 * step)
        monitor.compute_and_log()
    assert rows == [(0, None), (1, 5)]
    with pytest.raises(ConfigError, match="samples fell from 10 to 5"):
        monitor.update(time=3, batches=3, samples=5)
    monitor.reset()
    monitor.update(time=3, batches=3, samples=5)
    assert monitor.compute() == {"time": 3, "batches": 3, "samples": 5}


def on_absent_hardware(model, precision):
    accelerator = SimpleNamespace(model=lambda device: model)
    place = {"root_device": torch.device("meta"), "is_global_zero": True}
    strategy = SimpleNamespace(accelerator=accelerator, precision=Precision(precision), **place)
    return ThroughputMonitor(SimpleNamespace(strategy=strategy)).available_flops


@pytest.mark.parametrize(
    ("model", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16-mixed", 989),
        ("NVIDIA H100 PCIe", "16-true", 756),
        ("NVIDIA A100-SXM4-80GB", "32-true", 19.5),
        ("NVIDIA L40S", "bf16-true", 362),
        ("Tesla T4", "16-mixed", 65),
        ("TPU v5 lite", "bf16-true", 197),
        ("TPU v5p", "bf16-true", 459),
    ],
)
def test_the_peak_of_a_known_device(model, precision, teraflops):
    assert on_absent_hardware(model, precision) == teraflops * 1e12


@pytest.mark.parametrize("model", ["NVIDIA RTX A1000", "NVIDIA L40-24Q", "NVIDIA GeForce RTX 4090 Laptop GPU"])
def test_a_similar_name_is_not_taken_for_a_known_device(model, caplog):
    assert on_absent_hardware(model, "bf16-mixed") is None
    assert "Pass available_flops" in caplog.text


ACCURACY = """
import torch
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy
from fabric import Fabric

fabric = Fabric()
metric = BinaryAccuracy().to(fabric.device)
for number in fabric.setup_dataloaders(DataLoader(range(101), batch_size=8), exact=True):
    metric.update(number % 4 == 0, torch.ones_like(number))
fabric.print(float(metric.compute()))
"""


@pytest.mark.slow
def test_torchmetrics_gives_the_global_value_under_fabric_run(tmp_path):
    pytest.importorskip("torchmetrics")
    (tmp_path / "score.py").write_text(ACCURACY)
    done = command("run", "--devices", 2, "--accelerator", "cpu", "score.py", cwd=tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(26 / 101)
