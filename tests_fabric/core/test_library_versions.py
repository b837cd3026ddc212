"""A model of a library that is too old trains, but is neither loaded from its files nor exported."""

import re
import sys
from types import SimpleNamespace

import pytest
from torch import nn

from fabric import Fabric
from fabric._core.config.optional import OLDEST_VERSIONS, too_old_library
from fabric._core.process.log import logger
from fabric.errors import ConfigError
from tests_fabric.helpers.harness import ROOT


def test_the_extras_name_the_same_versions():
    named = set(re.findall(rf'"((?:{"|".join(OLDEST_VERSIONS)})\b[^"]*)"', (ROOT / "pyproject.toml").read_text()))
    assert named == {f"{name}>={major}.{minor}" for name, (major, minor) in OLDEST_VERSIONS.items()}


@pytest.mark.parametrize(("name", "old"), [("transformers", "4.57.6"), ("peft", "0.9.0"), ("diffusers", "0.30.0.dev0")])
def test_only_a_model_that_uses_the_old_library_is_refused(name, old, tmp_path, monkeypatch, caplog):
    fabric, layer = Fabric(accelerator="cpu"), type("Layer", (nn.Linear,), {"__module__": f"{name}.layers"})
    model = nn.Sequential(type("Mine", (layer,), {})(1, 1))
    monkeypatch.setitem(sys.modules, name, library := SimpleNamespace(__version__=old))
    for use in (fabric.load_raw, fabric.save_pretrained):
        with pytest.raises(ConfigError, match=f"{name} {old}.*pip install '{name}>="):
            use(tmp_path, model)
    monkeypatch.setattr(logger, "propagate", True)
    fabric.setup(nn.Linear(1, 1))
    assert "too old" not in caplog.text
    fabric.setup(model)
    assert f"{name} {old} is too old" in caplog.text
    library.__version__ = "{}.{}.0rc1".format(*OLDEST_VERSIONS[name])
    assert too_old_library(model) is None
