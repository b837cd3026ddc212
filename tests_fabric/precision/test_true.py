"""A true precision, against `module.to(dtype)`."""

import threading

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError


def test_forward_leaves_the_default_dtype_of_other_threads_alone():
    class Waits(nn.Linear):
        def forward(self, x):
            thread = threading.Thread(target=lambda: made.append(torch.tensor(999.0)))
            thread.start()
            thread.join()
            return super().forward(x)

    made, fabric = [], Fabric(accelerator="cpu", precision="bf16-true")
    with fabric.autocast():
        fabric.setup(Waits(1, 1))(torch.ones(1))
    assert made[0].item() == 999


def test_a_tensor_that_forward_makes_in_fp32_is_named():
    class Recurrent(nn.GRU):
        def forward(self, x, **options):
            return super().forward(x, torch.zeros(1, 2, **options))[0]

    model = Fabric(accelerator="cpu", precision="bf16-true").setup(Recurrent(2, 2))
    with pytest.raises(UsageError, match=r"dtype=x.dtype"):
        model(torch.ones(3, 2))
    assert model(torch.ones(3, 2), dtype=torch.bfloat16).shape == (3, 2)


def test_fp64_outputs_keep_their_bits():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    model = Fabric(accelerator="cpu", precision="64-true").setup(layer)
    assert model(torch.tensor([1 + 1e-10], dtype=torch.float64)).item() == 1 + 1e-10


def test_a_metric_in_the_model_keeps_counting():
    torchmetrics = pytest.importorskip("torchmetrics")
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    with fabric.init_module():
        inside = torchmetrics.SumMetric()
    model = fabric.setup(nn.ModuleList([nn.Linear(1, 1), inside, torchmetrics.SumMetric()]))
    assert model[0].weight.dtype == torch.bfloat16
    for metric in (model[1], model[2]):
        for value in (256, 1, 1, 1):
            metric.update(torch.tensor(value, dtype=torch.bfloat16))
        assert metric.compute().item() == 259
