"""The state dict of a sharded module: `load_state_dict` takes full tensors too, and `torch.save` refuses shards."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private, tree
from fabric.errors import UsageError


def accept_full_tensors(module: nn.Module) -> None:
    """Hook each submodule that has DTensors, so that shards are cut for one of them at a time."""
    for owner in module.modules():
        if _own_shards(owner):
            owner.register_load_state_dict_pre_hook(_cut_shards)
            owner.register_state_dict_post_hook(_after_state_dict)


def _own_shards(module: nn.Module) -> dict[str, Tensor]:
    own = torch_private.parameter_slots(module) | torch_private.buffer_slots(module)
    return {name: tensor for name, tensor in own.items() if shards.is_sharded(tensor)}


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
