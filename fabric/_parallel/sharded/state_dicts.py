"""nn.Module's own methods on a sharded module.

`load_state_dict` takes full tensors too, `torch.save` refuses a state dict of shards, and a `to()` that changes nothing
leaves the shards alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private, tree
from fabric._parallel.unwrap import plain_class
from fabric.errors import UsageError


def accept_full_tensors(module: nn.Module) -> None:
    """Hook each submodule that has DTensors, so that shards are cut for one of them at a time."""
    for owner in module.modules():
        if _own_shards(owner):
            owner.register_load_state_dict_pre_hook(_cut_shards)
            owner.register_state_dict_post_hook(_after_state_dict)
            vars(owner).setdefault(torch_private.MODULE_CONVERSION, partial(_convert, owner))


def _own_shards(module: nn.Module) -> dict[str, Tensor]:
    own = torch_private.parameter_slots(module) | torch_private.buffer_slots(module)
    return {name: tensor for name, tensor in own.items() if shards.is_sharded(tensor)}


def _convert(module: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """torch swaps each DTensor with its conversion, even with itself, and refuses to once fabric has hooked it."""
    slots = torch_private.parameter_slots(module)
    own = {name: parameter for name, parameter in slots.items() if shards.is_sharded(parameter)}
    function = partial(_keeping_strides, function)
    with torch.no_grad():
        changes_shards = any(function(shard) is not shard for shard in own.values())
    if changes_shards:
        return getattr(type(module), torch_private.MODULE_CONVERSION)(module, function, recurse)
    slots.update(dict.fromkeys(own))
    try:
        return getattr(plain_class(module), torch_private.MODULE_CONVERSION)(module, function, recurse)
    finally:
        slots.update(own)


def _keeping_strides(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A shard must stay contiguous, so `to(memory_format=torch.channels_last)` changes only its device and dtype."""
    converted = function(tensor)
    if shards.is_sharded(tensor) and tensor.dim() > 3 and converted.stride() != tensor.stride():
        return tensor.to(converted.device, converted.dtype)
    return converted


def _cut_shards(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, template in _own_shards(module).items():
        value = state_dict.get(prefix + name)
        if isinstance(value, Tensor) and not shards.is_sharded(value) and value.shape == template.shape:
            with torch.no_grad():
                state_dict[prefix + name] = shards.shard_like(value, template)


def _after_state_dict(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    refuse_pickling_shards([state_dict.get(prefix + name) for name in _own_shards(module)])


def refuse_pickling_shards(state_dict: Any) -> None:
    """Keep `torch.save` from passing this rank's shards off as the whole. A copy of one can be pickled as usual."""
    for _, leaf in tree.leaves(state_dict):
        if shards.is_sharded(leaf) and not isinstance(leaf, nn.Parameter) and shards.to_local(leaf).shape != leaf.shape:
            vars(leaf)["__reduce_ex__"] = _refuse


def _refuse(protocol: int) -> NoReturn:
    raise UsageError(
        "This state dict holds only this rank's shards, so a pickle of it, such as torch.save writes, would lack the "
        "rest. On every rank, call fabric.save(path, {'model': model, 'optimizer': optimizer}), or, to get plain "
        "weights on rank 0, fabric.full_state_dict(model)."
    )
