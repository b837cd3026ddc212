"""Each public name of the installed Lightning Fabric works at its own path here, or the manual says what to use."""

import importlib
import inspect
import pkgutil
import re
from unittest import mock

import lightning
import pytest
import torch
from lightning.fabric import strategies

import fabric
from fabric._core.config import settings
from tests_fabric.compat.test_lightning import WAIT_FOR_GLOO
from tests_fabric.helpers.harness import ROOT, assert_close, python

SENTENCE_OF_ADVICE = r"\. (Use|Pass|Leave|Give|Write|Check|It belongs|Import|PyTorch Lightning) "


def lightnings_modules():
    found = pkgutil.walk_packages(lightning.fabric.__path__, "lightning.fabric.")
    return [lightning.fabric, *(importlib.import_module(each.name) for each in found if "._" not in each.name)]


def public_names(module):
    """The classes and functions that a module defines and, of a package, also those that it exports."""
    for name, value in vars(module).items():
        if not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value)):
            is_exported = hasattr(module, "__path__") and value.__module__.startswith("lightning.")
            if is_exported or value.__module__ == module.__name__ or name in getattr(module, "__all__", ()):
                yield name


def lacks_advice(read):
    try:
        read()
    except (ImportError, AttributeError) as error:
        return not re.search(SENTENCE_OF_ADVICE, str(error))
    return False


def test_every_module_class_and_function():
    paths = [("fabric", name) for name in lightning.__all__]
    for module in lightnings_modules():
        paths += [(module.__name__.removeprefix("lightning."), name) for name in public_names(module)]
    assert len(paths) > 150
    page = (ROOT / "docs/reference/from-lightning.md").read_text()
    lines = [f"from {path} import {name}" for path, name in paths if f"`{name}`" not in page.split("## Names that")[1]]
    assert [line for line in lines if lacks_advice(lambda line=line: exec(line, {}))] == []


@pytest.mark.parametrize("name", ["Strategy", "SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "XLAFSDPStrategy"])
def test_every_attribute_of_a_strategy(name):
    ours = fabric.Fabric(accelerator="cpu").strategy
    names = [each for each in dir(getattr(strategies, name)) if not each.startswith("_")]
    assert [each for each in names if lacks_advice(lambda each=each: getattr(ours, each))] == []


def test_every_attribute_of_a_fabric_and_its_accelerator():
    theirs, ours = lightning.Fabric(accelerator="cpu"), fabric.Fabric(accelerator="cpu", loggers=mock.Mock())
    for their_object, our_object in ((theirs, ours), (theirs.accelerator, ours.accelerator)):
        names = [each for each in dir(their_object) if not each.startswith("_")]
        assert [each for each in names if lacks_advice(lambda n=each, o=our_object: getattr(o, n))] == []


def test_every_name_of_a_strategy():
    refused = {}
    for name in strategies.STRATEGY_REGISTRY.available_strategies():
        try:
            settings.choose_strategy(name)
        except fabric.errors.ConfigError as error:
            refused[name] = str(error)
    assert refused.keys() == {"dp", "deepspeed_stage_3_offload_nvme"}
    assert "'ddp'" in refused["dp"]


SAVE_SHARDED = """
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1)
fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
torch.manual_seed(0)
model = fabric.setup(torch.nn.Linear(3, 5))
optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=0.1))
fabric.backward(model(torch.ones(3)).square().sum())
optimizer.step()
fabric.save("sharded", {"model": model, "optimizer": optimizer, "step": 1})
"""


def test_training_goes_on_from_lightnings_sharded_folder(tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()

    (tmp_path / "save.py").write_text(SAVE_SHARDED + WAIT_FOR_GLOO)
    done = python("save.py", cwd=tmp_path, timeout=280)
    assert done.returncode == 0, done.stderr
    torch.manual_seed(0)
    expected, model = torch.nn.Linear(3, 5), torch.nn.Linear(3, 5)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}
    fabric.Fabric(accelerator="cpu").load(tmp_path / "sharded", state)
    step(model, state["optimizer"])
    optimizer = torch.optim.Adam(expected.parameters(), lr=0.1)
    for _ in range(state["step"] + 1):
        step(expected, optimizer)
    assert_close(model.state_dict(), expected.state_dict())


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)


def test_a_set_up_lightning_module_has_an_ema():
    own, net = fabric.Fabric(accelerator="cpu"), Classifier()
    own.setup(net, torch.optim.SGD(net.parameters()))
    ema = torch.optim.swa_utils.AveragedModel(net)
    assert ema.module.fabric is own and ema.module.layer.weight is not net.layer.weight
