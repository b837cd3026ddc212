"""Every cell of the manual's table of quantization by strategy."""

import re
from typing import NamedTuple

import pytest
import torch

from fabric import Fabric
from fabric.errors import ConfigError
from fabric.plugins import BitsandbytesPrecision, Precision
from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.helpers.harness import ROOT, assert_same
from tests_fabric.quantization.models import OPTIMIZERS, output, quantized_model, train, trained

pytestmark = pytest.mark.cpu_only("the table is about CPU ranks")


class Recipe(NamedTuple):
    form: str | None = None
    optimizer: str = "torch"
    plugin: Precision = Precision()


STRATEGIES = {"one process": None, "`ddp`": DDPStrategy, "`zero`": ZeROStrategy, "`fsdp`": FSDPStrategy}
RECIPES = {
    "`BitsandbytesPrecision`, 4 bits": Recipe(plugin=BitsandbytesPrecision("nf4-dq")),
    "`BitsandbytesPrecision`, `int8`": Recipe(plugin=BitsandbytesPrecision("int8")),
    "`BitsandbytesPrecision`, `int8-training`": Recipe(plugin=BitsandbytesPrecision("int8-training", torch.float32)),
    "bitsandbytes' `Linear4bit`": Recipe("bnb-nf4"),
    "bitsandbytes' `Linear8bitLt`, frozen": Recipe("bnb-int8"),
    "torchao's int8 weights, frozen": Recipe("torchao-int8"),
    "torchao's NF4 weights, frozen": Recipe("torchao-nf4"),
    "torchao's `AdamW8bit`": Recipe(optimizer="torchao"),
    "bitsandbytes' `AdamW8bit`": Recipe(optimizer="bnb"),
    '`precision="fp8-mixed"`': Recipe(plugin=Precision("fp8-mixed")),
}


def table():
    """By row and column."""
    page = (ROOT / "docs/reference/limits.md").read_text()
    text = re.search(r"^\| quantization \|.*?\n\n", page, re.M | re.S)[0]
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.strip().splitlines())
    return {name: dict(zip(columns, cells, strict=True)) for name, *cells in rows}


def outcome(fabric, recipe, folder):
    def set_up(seed):
        model = quantized_model(recipe.form, seed)
        model, optimizer = fabric.setup(model, OPTIMIZERS[recipe.optimizer](model.parameters(), lr=1e-2))
        return {"model": model, "optimizer": optimizer}

    try:
        first, second = set_up(0), set_up(1)
    except ConfigError as error:
        assert "Use " in str(error)
        return "refused"
    initial = output(first["model"])
    train(fabric, *first.values(), [0])
    fabric.checkpoint(folder, first, step=1)
    fabric.resume(folder, second)
    for state in (first, second):
        train(fabric, *state.values(), [1])
    assert_same(trained(second["model"]), trained(first["model"]))
    assert_same(output(second["model"]), output(first["model"]))
    assert not torch.equal(output(first["model"]), initial)
    return "yes"


def outcomes(fabric, names, folder):
    return {name: outcome(fabric, RECIPES[name], folder / str(list(RECIPES).index(name))) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("column", STRATEGIES)
def test_the_table(column, tmp_path):
    found, strategy = {}, STRATEGIES[column]
    for plugin in dict.fromkeys(recipe.plugin for recipe in RECIPES.values()):
        options = {"devices": 2, "strategy": strategy(start_method="fork")} if strategy else {}
        names = [name for name, recipe in RECIPES.items() if recipe.plugin == plugin]
        found |= Fabric(accelerator="cpu", plugins=plugin, **options).launch(outcomes, names, tmp_path)
    assert all(list(row) == list(STRATEGIES) for row in table().values())
    assert found == {name: row[column] for name, row in table().items()}
