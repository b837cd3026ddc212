"""What users' programs depend on: the names, signatures and options, and the types that a checker sees.

After a deliberate change, renew the snapshot with `python -m tests_fabric.project.test_public_api`, and read its diff.
"""

import inspect
from pathlib import Path
from typing import get_args

import pytest

import fabric
from fabric._core.config import settings
from fabric._data.loader import FabricLoader
from fabric._step.module import FabricModule
from fabric._step.optimizer import FabricOptimizer
from tests_fabric.helpers.harness import ROOT, python
from tests_fabric.lightning.names import NAMES

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = ("accelerators", "errors", "loggers", "plugins", "strategies", "utilities")
# Of these classes, only the constructor and the members listed are public.
MEMBERS = {
    fabric.accelerators.Accelerator: "is_available auto_device_count",
    fabric.strategies.Strategy: "root_device global_rank local_rank node_rank world_size is_global_zero "
    "barrier broadcast all_reduce all_gather "
    "name shards_model sharded_checkpoints supports check_settings mesh_axes parallelize "
    "device_mesh data_rank data_world_size",
    fabric.plugins.Precision: "dtype convert_module convert_input convert_output forward_context "
    "tensor_init_context module_init_context",
    FabricModule: "mark_forward_method",
    FabricOptimizer: "step_was_skipped",
    FabricLoader: "epoch set_epoch state_dict load_state_dict",
}


def signature(function):
    """Without annotations, which print differently from one Python to the next."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def members(name, kind):
    if kind not in MEMBERS and issubclass(kind, tuple(MEMBERS)):
        return
    ours = {member for base in kind.__mro__ if base.__module__.startswith("fabric.") for member in vars(base)}
    public = [member for member in ours if not member.startswith("_") and hasattr(kind, member)]
    for member in sorted(MEMBERS[kind].split() if kind in MEMBERS else public):
        value = getattr(kind, member)
        yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def describe():
    for module in (fabric, *(getattr(fabric, name) for name in MODULES)):
        for short in sorted(module.__all__):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if not isinstance(value, type):
                yield f"{name}{signature(value)}"
            elif issubclass(value, Exception):
                yield f"{name} <- {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield f"{name}{signature(value.__init__) if inspect.isfunction(value.__init__) else ''}"
                yield from members(name, value)
    for name, kind in (("model", FabricModule), ("optimizer", FabricOptimizer), ("loader", FabricLoader)):
        yield from members(name, kind)
    for name in ("ACCELERATORS", "PRECISIONS", "STRATEGIES"):
        yield f"{name.lower()}: {' '.join(getattr(settings, name))}"
    for name, command in sorted(pytest.importorskip("fabric._cli").main.commands.items()):
        yield f"$ fabric {name}"
        for option in command.params:
            default = f" = {option.default}" if isinstance(option.default, str | int | float) else ""
            yield f"$ fabric {name} {' '.join(option.opts + option.secondary_opts)}{default}"


def test_the_public_api_is_that_of_the_snapshot():
    assert list(describe()) == SNAPSHOT.read_text().splitlines(), __doc__


SCRIPT = """
import torch
from torch import Tensor
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset
from typing_extensions import assert_type

import fabric as L
from fabric import Fabric
from fabric.plugins import MixedPrecision, Precision
from fabric.strategies import DeepSpeedStrategy
from fabric.wrappers import _FabricModule


class Net(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def generate(self, length: int) -> list[str]:
        return ["a"] * length


fabric = L.Fabric(precision="bf16-mixed", strategy=DeepSpeedStrategy(stage=3))
net = Net()
data = DataLoader(TensorDataset(torch.ones(4, 2)))

model, adam = fabric.setup(net, AdamW(net.parameters()))
model, first, second = fabric.setup(net, SGD(net.parameters()), adam)
model, adam, scheduler = fabric.setup(net, adam, scheduler=StepLR(adam, 1))
alone: torch.nn.Module = fabric.setup(net)
assert_type((adam, first, second, scheduler), tuple[AdamW, SGD, AdamW, StepLR])
assert_type(fabric.setup_optimizers(first), SGD)

loader = fabric.setup_dataloaders(data, exact=True)
train, test = fabric.setup_dataloaders(data, data)
assert_type((loader.epoch, train.padding, len(test), fabric.setup_dataloader(data).epoch), tuple[int, int, int, int])
for (x,) in loader:
    fabric.backward(model(x).sum())
    assert_type(fabric.clip_gradients(model, adam, max_norm=1), torch.Tensor)

assert_type((model, fabric.setup(net), fabric.setup_module(net)), tuple[Net, Net, Net])
assert_type(model.generate(3), list[str])

loss = torch.ones(1)
assert_type((fabric.all_reduce(loss), fabric.all_reduce(1), fabric.all_gather(0.5)), tuple[Tensor, Tensor, Tensor])
assert_type(fabric.all_reduce({"loss": loss, "seen": 3}), dict[str, Tensor])
assert_type(fabric.all_gather((loss, [loss])), tuple[Tensor, list[Tensor]])
assert_type((fabric.gather(loss), fabric.gather(["a"]), fabric.gather(3)), tuple[Tensor, list[str], list[int]])
assert_type(fabric.gather({"loss": loss}), dict[str, Tensor])
assert_type(fabric.broadcast("path"), str)

# A result of type Any would pass these lines, and so leave their comments unused, which is an error.
model.generate("three")  # type: ignore[arg-type]
Fabric(precision="bf16-mixd")  # type: ignore[arg-type]
Precision("fp16")  # type: ignore[arg-type]
MixedPrecision("mixed", "cpu")  # type: ignore[arg-type]
L.LightningModule  # type: ignore[attr-defined]
L.strategies.DataParallelStrategy  # type: ignore[attr-defined]
assert isinstance(model, _FabricModule)
model.mark_forward_method(1)  # type: ignore[arg-type]
model.generate("three")  # type: ignore[arg-type]
"""


def test_the_type_of_a_precision_has_every_name():
    assert set(settings.PRECISIONS) <= set(get_args(settings.PrecisionName))
    assert {
        settings.choose("precision", name, settings.PRECISIONS) for name in get_args(settings.PrecisionName)
    } == set(settings.PRECISIONS)


@pytest.mark.slow
def test_mypy_sees_results_precisions_and_lightnings_names(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(SCRIPT)
    imports = [(module, name) for module, names in NAMES.items() for name in names]
    lines = [f"from {module} import {name} as name_{number}\n" for number, (module, name) in enumerate(imports)]
    (tmp_path / "names.py").write_text("".join(lines))
    options = ["--strict", "--follow-imports=silent", "--config-file=", f"--cache-dir={ROOT / '.mypy_cache' / 'user'}"]
    done = python("-m", "mypy", *options, "user.py", "names.py", cwd=tmp_path, env={"MYPYPATH": str(ROOT)}, timeout=290)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()))
