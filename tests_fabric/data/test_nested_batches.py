"""A batch that refers back to itself is refused, by name."""

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError


class TakesNode(nn.Linear):
    def forward(self, node):
        return super().forward(node["x"])


def test_a_cycle_is_refused_wherever_fabric_looks_for_tensors():
    root = {"x": torch.ones(1), "children": []}
    root["children"].append({"x": torch.ones(1), "parent": root})
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    for call in (fabric.to_device, fabric.broadcast, fabric.setup(TakesNode(1, 1))):
        with pytest.raises(UsageError, match=r"\['children'\]\[0\]\['parent'\].*100 levels.*back reference"):
            call(root)
