"""Programs that count on Lightning's way to run a true precision, which sets torch's default dtype during forward."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError
from fabric.plugins import BitsandbytesPrecision
from tests_fabric.helpers.harness import assert_same


def test_the_error_names_a_way_that_leaves_the_model_as_it_is():
    class WithPositions(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(2))

    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    model, x = fabric.setup(WithPositions(2, 2)), torch.ones(2, dtype=torch.bfloat16)
    with pytest.raises(UsageError, match=r"with fabric.init_tensor\(\)"):
        model(x)
    with fabric.init_tensor():
        output = model(x)
    assert_same(output, nn.functional.linear(x + 1, model.weight, model.bias))


@pytest.mark.cpu_only("the simulator lacks bitsandbytes' kernels")
def test_a_stable_embedding_that_is_put_in_after_set_up_as_litgpt_does():
    bnb = pytest.importorskip("bitsandbytes")
    precision = BitsandbytesPrecision("nf4", torch.bfloat16)
    fabric = Fabric(accelerator="cpu", plugins=precision)
    model, tokens = fabric.setup(nn.Sequential(nn.Embedding(5, 64), nn.Linear(64, 64))), torch.arange(5)
    model.module[0] = bnb.nn.StableEmbedding(5, 64).to(torch.bfloat16)
    with fabric.init_tensor():
        expected = model[1](copy.deepcopy(model[0])(tokens))
    assert_same(model(tokens), expected.float())
    assert pickle.loads(pickle.dumps(precision)) == precision
