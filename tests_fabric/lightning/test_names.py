"""Lightning's paths, names, arguments and variables. tests_fabric/compat compares them with Lightning itself."""

import importlib
import logging
import os
import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader

from fabric import Fabric, seed_everything
from fabric._core.config.settings import Config
from fabric.accelerators import CPUAccelerator, find_usable_cuda_devices
from fabric.errors import CheckpointError, ConfigError, LaunchError, UsageError
from fabric.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision, TransformerEnginePrecision
from fabric.strategies import (
    STRATEGY_REGISTRY,
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    ZeROStrategy,
)
from fabric.utilities import Throughput, is_shared_filesystem
from fabric.utilities.apply_func import convert_tensors_to_scalars, convert_to_tensors
from fabric.utilities.data import has_iterable_dataset, has_len
from fabric.utilities.init import _materialize_meta_tensors
from fabric.utilities.load import _lazy_load, _materialize_tensors, _NotYetLoadedTensor
from fabric.utilities.rank_zero import WarningCache, rank_zero_deprecation, rank_zero_only
from fabric.utilities.seed import pl_worker_init_function
from fabric.wrappers import _FabricDataLoader, _FabricModule, _FabricOptimizer, _unwrap_objects
from tests_fabric.helpers.harness import assert_same, on_ranks, python
from tests_fabric.lightning.names import NAMES


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


def test_every_name_is_one_object_at_each_of_its_paths():
    found = {}
    for path, names in NAMES.items():
        module = importlib.import_module(path)
        assert module.__file__.endswith(".py") and set(names) <= set(dir(module))
        for name in names:
            assert found.setdefault(name, getattr(module, name)) is getattr(module, name)
    assert pickle.loads(pickle.dumps(rank_zero_only)) is rank_zero_only
    assert (DDPStrategy.__module__, CPUAccelerator.__module__) == ("fabric.strategies.ddp", "fabric.accelerators.cpu")


def test_importing_fabric_loads_no_torch_and_installs_no_finder():
    code = """
import sys
finders = list(sys.meta_path)
import fabric.strategies
assert "torch" not in sys.modules and sys.meta_path == finders
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("from fabric import LightningModule", ImportError, "keep importing it from `lightning`"),
        ("import fabric as L; L.Trainer", ImportError, "keep importing it from `lightning`"),
        ("from fabric import pytorch", ImportError, "lightning.pytorch"),
        ("from fabric.plugins.environments import SLURMEnvironment", ImportError, "launchers are detected"),
        ("from fabric.plugins.io import TorchCheckpointIO", ImportError, r"fabric\.save\(\)"),
        ("from fabric.strategies import DataParallelStrategy", ImportError, "Use DDPStrategy"),
        ("from fabric.plugins.precision.amp import CSVLogger", ImportError, "cannot import name"),
        ("import fabric.utilities.nothing", ModuleNotFoundError, "No module named"),
        ("import fabric as L; L.utilities.seed.nothing", AttributeError, "'fabric.utilities.seed' has no attribute"),
        ("import fabric as L; L.fabric.strategies.STRATEGY_REGISTRY.register('own')", ConfigError, "instance"),
        ("Fabric().strategy.save_checkpoint", AttributeError, r"fabric\.save\(\)"),
        ("Fabric().sharded_model", AttributeError, "init_module"),
        ("Fabric().accelerator.setup_device", AttributeError, "select"),
    ],
)
def test_a_lacking_name_says_what_to_use(line, kind, message):
    with pytest.raises(kind, match=message):
        exec(line, {"Fabric": Fabric})


def test_a_strategy_with_one_of_lightnings_hooks_is_refused():
    class Own(DDPStrategy):
        def setup_module(self, module):
            return module

    with pytest.raises(ConfigError, match="Own.setup_module would never be called.*parallelize"):
        Fabric(accelerator="cpu", strategy=Own())


def test_arguments_that_ask_for_what_happens_anyway_are_accepted():
    policy = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    strategy = FSDPStrategy(
        use_orig_params=True,
        sync_module_states=True,
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE,
        ignored_modules=None,
        activation_checkpointing=[nn.Linear],
        mixed_precision=policy,
    )
    assert (strategy.param_dtype, strategy.reduce_dtype) == (torch.bfloat16, torch.float32)
    assert strategy._checkpoint_policy == [nn.Linear]
    DDPStrategy(init_sync=True, process_group=None, checkpoint_io=None, cluster_environment=None)
    assert Fabric(accelerator="cpu").setup(nn.Linear(1, 1), _reapply_compile=False).dtype == torch.float32
    assert [seed_everything(seed) for seed in (torch.tensor([5]), np.array(6), torch.tensor(7.0))] == [5, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FSDPStrategy(use_orig_params=False), "original parameters"),
        (lambda: FSDPStrategy(forward_prefetch=True), "parallelize_fn"),
        (lambda: FSDPStrategy(misspelled=None), "'misspelled'"),
        (lambda: FSDPStrategy(mixed_precision=fsdp.MixedPrecision(buffer_dtype=torch.half)), "buffer_dtype"),
        (lambda: DeepSpeedStrategy(stage=4), "stage=4"),
        (lambda: DeepSpeedStrategy(stage=3, remote_device="nvme"), "NVMe"),
        (lambda: DeepSpeedStrategy(allgather_bucket_size=5), "allgather_bucket_size.*no such setting"),
        (lambda: DeepSpeedStrategy(config={"gradient_accumulation_steps": 4}), "no_backward_sync"),
        (lambda: DeepSpeedStrategy(config={"zero_optimization": {"offload_param": {"device": "nvme"}}}), "NVMe"),
        (lambda: DeepSpeedStrategy(config={"zero_optimization": {"offload_param": {"device": "CPU"}}}), "'CPU'"),
        (lambda: DeepSpeedStrategy(config={"zero_optimization": True}), "zero_optimization=True.*dict"),
        (lambda: MixedPrecision("bf16-true", "cpu"), "16-mixed, bf16-mixed"),
        (lambda: MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=8)), "default settings"),
        (lambda: TransformerEnginePrecision(weights_dtype=torch.bfloat16), "fp8-mixed"),
        (lambda: Fabric(strategy="single_xla", accelerator="cpu"), "one XLA device"),
        (lambda: Fabric(accelerator="cuda", strategy=DDPStrategy(accelerator=CPUAccelerator())), "'cuda'.*'cpu'"),
        (lambda: Fabric(devices=3, strategy=DDPStrategy(parallel_devices=["cpu"] * 2)), "devices=3"),
        (lambda: Fabric(precision=32, strategy=DDPStrategy(precision=HalfPrecision())), "contradicts"),
    ],
)
def test_arguments_with_no_equivalent_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_strategy_passes_its_settings_to_the_fabric():
    first = Fabric(precision="bf16-true", strategy=DDPStrategy(parallel_devices=[torch.device("cpu")] * 3))
    assert (first.world_size, first.device.type) == (3, "cpu")
    options = {"accelerator": first.accelerator, "precision": first._precision, "checkpoint_io": None}
    second = Fabric(strategy=SingleDeviceStrategy(device=first.device, **options))
    assert second.setup(nn.Linear(1, 1)).dtype == torch.bfloat16
    assert [isinstance(each.strategy, ParallelStrategy) for each in (first, second)] == [True, False]


@pytest.mark.parametrize(
    ("strategy", "kind", "offloads"),
    [
        ("deepspeed", ZeROStrategy, False),
        ("deepspeed_stage_1", ZeROStrategy, False),
        ("deepspeed_stage_2_offload", FSDPStrategy, True),
        ("deepspeed_stage_3", FSDPStrategy, False),
        ("fsdp_cpu_offload", FSDPStrategy, True),
        ({"stage": 3, "offload_optimizer": True, "overlap_comm": True}, FSDPStrategy, True),
        ({"zero_optimization": False}, DDPStrategy, False),
        ({"pin_memory": False, "load_full_weights": False}, ZeROStrategy, False),
        ({"config": {"bf16": {"enabled": False}, "zero_optimization": {"offload_param": None}}}, DDPStrategy, False),
        ({"config": {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}}, ZeROStrategy, False),
    ],
)
def test_lightnings_strategies_have_one_in_their_place(strategy, kind, offloads):
    strategy = DeepSpeedStrategy(**strategy) if isinstance(strategy, dict) else strategy
    assert not isinstance(strategy, str) or strategy in STRATEGY_REGISTRY.available_strategies()
    chosen = Fabric(accelerator="cpu", devices=2, strategy=strategy).strategy
    assert (type(chosen), chosen.offloads_to_cpu) == (kind, offloads)


def test_the_start_up_line_says_what_stands_for_deepspeed(caplog):
    def start(fabric):
        with caplog.at_level(logging.INFO, "fabric"):
            Fabric(accelerator="cpu", strategy="deepspeed_stage_2").launch()
        return caplog.text

    text = Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(start)
    assert "ddp_sharded (in place of DeepSpeed stage 2)" in text


def test_single_xla_is_one_xla_device():
    assert Config.parse("auto", "single_xla", "auto", None, None) == Config(accelerator="xla", devices=1)
    assert SingleDeviceXLAStrategy(device=2).device == torch.device("xla", 2)


def test_precision_classes():
    classes = (MixedPrecision, HalfPrecision, DoublePrecision)
    plugins = (
        MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")),
        HalfPrecision("bf16-true"),
        DoublePrecision(),
    )
    for plugin, dtype in zip(plugins, (torch.float32, torch.bfloat16, torch.float64), strict=True):
        assert Fabric(accelerator="cpu", plugins=plugin).setup(nn.Linear(1, 1)).dtype == dtype
        by_name = Fabric(accelerator="cpu", precision=plugin.precision)._precision
        assert [kind for kind in classes if isinstance(by_name, kind)] == [type(plugin)]
        assert pickle.loads(pickle.dumps(plugin)) == plugin
    assert not isinstance(Precision(), classes)


def test_lightnings_variables(environment, caplog):
    environment.update(LT_ACCELERATOR="cpu", LT_DEVICES="3", LT_NUM_NODES="2", LT_STRATEGY="fsdp", LT_PRECISION="bf16")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fabric = Fabric(devices=3)
        assert Fabric(strategy=SingleDeviceStrategy("cpu")).world_size == 1
    assert (fabric.world_size, fabric.strategy.name, fabric._precision.precision) == (6, "fsdp", "bf16-mixed")
    assert Fabric(devices=2).world_size == 6
    assert "LT_DEVICES=3 overrides the script's devices=2" in caplog.text
    with pytest.raises(ConfigError, match="LT_STRATEGY=fsdp contradicts"):
        Fabric(strategy=DDPStrategy())
    environment["LT_DEVICES"] = "many"
    with pytest.raises(ConfigError, match="LT_DEVICES=many.*count"):
        Fabric()


def test_the_variables_that_fabric_run_sets_are_for_reading(environment):
    environment.update(Config(devices=(1,), precision="16-mixed").environment())
    assert (environment["LT_DEVICES"], environment["LT_PRECISION"], environment["LT_CLI_USED"]) == (
        "1,",
        "16-mixed",
        "1",
    )
    assert Fabric(accelerator="cpu")._precision.precision == "32-true"  # as in a process that a rank has started


def test_assigning_loggers():
    first, second = mock.Mock(), mock.Mock()
    fabric = Fabric(accelerator="cpu", loggers=first)
    fabric._loggers = [second]
    fabric.log("loss", 1.0, step=2)
    second.log_metrics.assert_called_once_with({"loss": 1.0}, step=2)
    assert fabric.logger is second and fabric._loggers == [second] and not first.log_metrics.called
    with pytest.raises(ConfigError, match="not a logger"):
        fabric._loggers = ["logs"]


def test_wrappers():
    fabric, net = Fabric(accelerator="cpu"), nn.Linear(1, 1)
    originals = (net, torch.optim.SGD(net.parameters()), DataLoader([1]))
    model, optimizer, loader = wrapped = (*fabric.setup(*originals[:2]), fabric.setup_dataloaders(originals[2]))
    assert all(map(isinstance, wrapped, (_FabricModule, _FabricOptimizer, _FabricDataLoader)))
    assert _unwrap_objects({"all": wrapped, "step": 1}) == {"all": originals, "step": 1}
    assert (model._original_module, optimizer._optimizer, loader._dataloader) == originals
    assert model._forward_module is net
    with pytest.raises(UsageError, match="before fabric.setup"):
        model._forward_module = net
    net._original_module = "its own"
    model._original_module += " still"
    assert net._original_module == "its own still"


def test_lazy_load(tmp_path):
    net = nn.Linear(3, 2)
    torch.save({"model": net.state_dict(), "step": 3}, tmp_path / "a.pt")
    saved = _lazy_load(tmp_path / "a.pt")
    weight = saved["model"]["weight"]
    assert isinstance(weight, _NotYetLoadedTensor) and saved["step"] == 3
    assert {type(weight._load_tensor()), type(weight + 1), type(_materialize_tensors(weight))} == {torch.Tensor}
    other = nn.Linear(3, 2)
    other.load_state_dict(saved["model"])
    torch.save(saved, tmp_path / "b.pt")
    for copy in (other.state_dict(), torch.load(tmp_path / "b.pt")["model"]):
        assert_same(copy, net.state_dict())
    with pytest.raises(FileNotFoundError):
        _lazy_load(tmp_path / "absent.pt")
    torch.save(net, tmp_path / "module.pt")
    with pytest.raises(CheckpointError, match="weights_only=False"):
        _lazy_load(tmp_path / "module.pt")


def test_materialize_meta_tensors_keeps_what_was_loaded():
    with torch.device("meta"):
        net, without_reset = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), nn.ParameterList([torch.ones(1)])
    net.load_state_dict({"0.weight": torch.full((2, 2), 7.0)}, strict=False, assign=True)
    _materialize_meta_tensors(net, "cpu")
    assert (net[0].weight == 7).all() and (net[0].bias.abs() < 1).all() and (net[1].weight == 1).all()
    with pytest.raises(UsageError, match="reset_parameters"):
        _materialize_meta_tensors(without_reset, "cpu")


def test_find_usable_cuda_devices():
    def zeros(shape, device):
        if device.index == 1:
            raise RuntimeError("busy")

    with mock.patch("torch.cuda.device_count", return_value=3), mock.patch("torch.zeros", zeros):
        assert [find_usable_cuda_devices(count) for count in (-1, 0, 1, 2)] == [[0, 2], [], [0], [0, 2]]
        with pytest.raises(LaunchError, match=r"only \[0, 2\]"):
            find_usable_cuda_devices(3)
        with pytest.raises(ConfigError, match="has 3"):
            find_usable_cuda_devices(4)


def test_small_helpers():
    throughput = Throughput(available_flops=10, world_size=4, window_size=2)
    for step in (1, 2):
        throughput.update(time=2 * step, batches=step, samples=6 * step, flops=5)
    assert (throughput.compute()["samples_per_sec"], throughput.compute()["device/mfu"]) == (12, 0.25)
    assert convert_tensors_to_scalars(convert_to_tensors({"a": [1, np.ones(1)]}, "cpu")) == {"a": [1, 1.0]}
    assert has_len(DataLoader([1])) and not has_len(iter([1])) and not has_iterable_dataset(DataLoader([1]))

    def draw(rank):
        torch.manual_seed(0)
        pl_worker_init_function(0, rank)
        return np.random.rand()

    assert draw(0) == draw(0) != draw(1)


@on_ranks(["ddp2"])
def test_helpers_that_know_the_ranks(fabric, tmp_path):
    rank, strategy = fabric.global_rank, fabric.strategy
    rank_zero_only.rank = 5  # the job knows better
    assert rank_zero_only.rank == rank
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        cache = WarningCache()
        cache.warn("once"), cache.warn("once"), rank_zero_deprecation("old")
    assert [(str(each.message), each.filename) for each in heard] == [("once", __file__), ("old", __file__)] * (
        not rank
    )

    assert [strategy.reduce_boolean_decision(rank == 0, all=every) for every in (True, False)] == [False, True]
    assert strategy.distributed_sampler_kwargs == {"num_replicas": 2, "rank": rank}
    assert (strategy.num_nodes, strategy.num_processes) == (1, 2)
    assert is_shared_filesystem(strategy, tmp_path) and not is_shared_filesystem(strategy, tmp_path / str(rank))
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="rank 0"):
        is_shared_filesystem(strategy, tmp_path / "absent")
