"""A language model with a vision or audio encoder, a tower, which a rank whose batch is only text does not run.

FSDP needs all ranks to run the same units. So before each forward of such a model, the ranks' hosts compare which
arguments they were given. If those are alike, the forward is an ordinary one. If not, all ranks gather the towers'
units for the length of the forward, and again for the backward pass, as FSDP does with the root. A rank that has not
used them contributes zeros to their gradients.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.tensors import tree
from fabric._parallel.sharded.fsdp_hooks import Unit, call_with_units

_TOWER_NAME = re.compile(r"vision|visual|image|img|video|audio|speech|tower|\bvit\b", re.IGNORECASE)


def find_towers(units: list[Unit], comm: Communicator) -> "Towers | None":
    """None unless the root, which is the first unit, has both a tower and an embedding outside it."""
    root, *blocks = units
    in_towers = {
        inner for tower in _towers_in(root.module, {unit.module for unit in blocks}) for inner in tower.modules()
    }
    if not in_towers or not any(isinstance(m, nn.Embedding) and m not in in_towers for m in root.module.modules()):
        return None
    # Llama 3.2 Vision also skips the layers that attend to the image.
    optional = [unit for unit in blocks if unit.module in in_towers or "CrossAttention" in type(unit.module).__name__]
    return Towers([root, *optional], [unit for unit in blocks if unit not in optional], comm)


def _towers_in(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost submodules that are named like a tower. One that has all the blocks is the model itself."""
    for name, child in module.named_children():
        has_all_blocks = bool(blocks) and blocks.issubset(child.modules())
        if _TOWER_NAME.search(f"{name} {type(child).__name__}") and not has_all_blocks:
            if next(child.parameters(), None) is not None:
                yield child
        elif child not in blocks:
            yield from _towers_in(child, blocks)


class Towers:
    """The units of one model: those whose weights only some ranks may use, root first, and those that all ranks run."""

    def __init__(self, optional: list[Unit], common: list[Unit], comm: Communicator) -> None:
        self._optional, self._common, self._comm = optional, common, comm

    def inputs_differ(self, args: Any, kwargs: Any) -> bool:
        """Whether the ranks were given different kinds of arguments. This does not wait for the device."""
        given = sorted(repr((path, leaf is False)) for path, leaf in tree.leaves((args, kwargs)) if _is_given(leaf))
        checksum = zlib.crc32("".join(given).encode()).to_bytes(4, "little")
        return len(set(self._comm.checked_all_gather(payload=checksum))) > 1

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a forward in which the ranks may use different towers."""
        shards = (record.sharded_param for unit in self._optional for record in unit.records)
        with ExitStack() as stack:
            if torch.is_grad_enabled() and any(shard.requires_grad for shard in shards):
                for unit in self._optional:
                    unit.may_be_used_elsewhere = True
                for unit in self._common:
                    hook = unit.module.register_forward_pre_hook(_differentiate_input, prepend=True, with_kwargs=True)
                    stack.enter_context(hook)
            root, *towers = self._optional
            # The towers get no inputs, so that all ranks reduce their gradients at the same point, as backward ends.
            return root.call_method(
                lambda *args, **kwargs: call_with_units(towers, lambda: function(*args, **kwargs), (), {}), args, kwargs
            )


def _is_given(argument: Any) -> bool:
    return argument is not None and not (isinstance(argument, Tensor) and argument.numel() == 0)


@torch.compiler.disable
def _differentiate_input(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Backward goes through a block to reach a tower, and so must go through it on a rank that has run none too."""
    inputs = [leaf for _, leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not torch.is_grad_enabled() or not inputs or any(tensor.requires_grad for tensor in inputs):
        return None
    linked = inputs[0].detach().requires_grad_().clone()
    return tree.map_tensors(lambda tensor: linked if tensor is inputs[0] else tensor, (args, kwargs))
