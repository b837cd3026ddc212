"""`fabric.backward(loss, inputs=...)`. Under FSDP the user names shards, but the graph has the gathered parameters."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from fabric._parallel.grad_sync import GradSync


def with_live_inputs(args: Any, kwargs: Any, grad_syncs: list[GradSync]) -> tuple[Any, Any]:
    """The arguments of `Tensor.backward`, with the tensors of the graph as its `inputs`, which is the fourth."""
    inputs = args[3] if len(args) == 4 else kwargs["inputs"]
    if inputs is None:
        return args, kwargs
    if isinstance(inputs, Tensor | GradientEdge):
        inputs = [inputs]
    inputs = list(inputs.values() if isinstance(inputs, Mapping) else inputs)
    for grad_sync in grad_syncs:
        inputs = grad_sync.backward_inputs(inputs)
    return args[:3], kwargs | {"inputs": inputs}
