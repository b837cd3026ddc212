"""peft's LoRA on experts, which wraps their module once for each parameter that it adapts.

An adapter's `A` has shape (experts * r, in), with the rows of each expert together, so a rank's rows are those of its
own experts. `B` has shape (out, r * experts), with the experts' columns interleaved, which no placement can describe.
So it too is stored by rows, and an all-to-all gives each rank all rows of its own columns.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors.torch_private import child_slots
from fabric._parallel.experts.exchange import all_to_all
from fabric.errors import ConfigError


def wrappers(module: nn.Module) -> Iterator[Any]:
    """The layers that peft has put around a module of experts, from the outermost, which is `module`."""
    while "base_layer" in child_slots(module):
        yield module
        module = child_slots(module)["base_layer"]


def without_adapters(module: nn.Module) -> Any:
    """The module of experts itself."""
    layers = list(wrappers(module))
    return layers[-1].base_layer if layers else module


def check_adapters(module: nn.Module, name: str, size: int) -> None:
    """Raise unless `size` ranks can divide the adapters around a module of experts."""
    for wrapper in wrappers(module):
        if not hasattr(wrapper, "get_delta_factors") or wrapper.get_param().dim() != 3:
            raise ConfigError(
                f"{name!r} has an adapter that cannot be split by expert. Use LoRA on the experts' matrices, with a "
                "peft as new as 0.22, or use `shard` alone."
            )
        if wrapper.out_features % size:
            raise ConfigError(
                f"LoRA on {wrapper.parameter_name!r} of {name!r} has {wrapper.out_features} output features, which "
                f"the {size} ranks that divide the experts do not divide. Give `expert` a size that does."
            )


def add_updates(wrapper: Any, group: GroupCollectives, replace: Any) -> None:
    """Add the active adapters to the weight of this rank's experts, while the modules hold local tensors.

    `replace(module, name, tensor)` puts a tensor in the place of a parameter until the forward ends.
    """
    if wrapper.merged or wrapper.disable_adapters:
        return
    for adapter in (adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A):
        layer = wrapper.lora_B[adapter]
        replace(layer, "weight", _own_columns(layer.weight, wrapper.num_experts, group))
        left, right, scaling = wrapper.get_delta_factors(adapter)
        with torch.autocast(left.device.type, enabled=False):  # which would round the weight before the sum
            weight = torch.baddbmm(wrapper.get_param(), left, right, alpha=scaling)
        replace(wrapper.get_base_layer(), wrapper.parameter_name, weight)


def _own_columns(rows: Tensor, own_experts: int, group: GroupCollectives) -> Tensor:
    """From this rank's rows of `B`, all rows of its experts' columns."""
    by_owner = rows.unflatten(1, (-1, group.size, own_experts)).movedim(2, 0)
    sizes = [len(rows)] * group.size
    return all_to_all(by_owner.flatten(2).flatten(0, 1), sizes, sizes, group)
