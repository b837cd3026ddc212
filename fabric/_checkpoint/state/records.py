"""What a save records beside the state: optional attributes of the top-level dict, as `_metadata` is of a state dict.

They add no key, and plain `torch.load` reads them with `weights_only=True`. A checkpoint may lack any of them.
docs/contributing/checkpoint-format.md describes each.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fabric._checkpoint.format import tensors
from fabric._checkpoint.format.version import KEY
from fabric._checkpoint.state.capture import optimizer_name
from fabric._core.tensors import shards, tree
from fabric._parallel.optimizers import parameter_naming
from fabric._parallel.optimizers.step import GroupNames
from fabric._step.module import original
from fabric._step.optimizer import find_record

LAYOUTS = "_fabric_layouts"
PARAMETER_NAMES = "_fabric_parameter_names"
OMITTED = "_fabric_omitted"
RANK_VALUES = "_fabric_rank_values"
RANK_DEVICE = "rank"
"""Stands for the device of whichever rank saves or loads a tensor."""


def attach(saved: dict[str, Any], layouts: Any, parameter_names: Any, omitted: Any, rank_values: Any) -> dict[str, Any]:
    """`saved` with those of the records that are not empty."""
    records = {LAYOUTS: layouts, PARAMETER_NAMES: parameter_names, OMITTED: omitted, RANK_VALUES: rank_values}
    annotated = OrderedDict(saved)
    vars(annotated).update({name: record for name, record in records.items() if record})
    return annotated if vars(annotated) else saved


def layouts(saved: dict[str, Any], rank_device: torch.device) -> dict[str, dict[str, Any]]:
    """The device and the sharding of each tensor that is not a plain CPU tensor, by the `repr` of its path."""
    found = {}
    for path, tensor in tensors.by_path(saved).items():
        if type(tensor) is torch.Tensor and tensor.is_cpu:
            continue
        layout: dict[str, Any] = {}
        if tensor.device.type == rank_device.type != "cpu" and rank_device.index in (None, tensor.device.index):
            layout["device"] = RANK_DEVICE
        elif not tensor.is_cpu and not tensor.is_meta:
            layout["device"] = str(tensor.device)
        if shards.is_sharded(tensor):
            layout["mesh_axes"] = mesh_axes(tensor.device_mesh)
            layout["shard_dims"] = shards.shard_dims(tensor)
        if layout and path[0] != KEY:
            found[repr(path)] = layout
    return found


def mesh_axes(mesh: Any) -> list[Any]:
    """The names of a device mesh's axes, or their numbers if they have none."""
    return list(mesh.mesh_dim_names or range(mesh.ndim))


def parameter_names(state: Mapping[str, Any]) -> dict[str, GroupNames]:
    """For each optimizer of the state, the names of the parameters in each of its groups."""
    optimizers = tensors.instances_of(Optimizer, state)
    return {optimizer_name(path): group_names(optimizer, state) for path, optimizer in optimizers.items()}


def group_names(optimizer: Optimizer, state: Any) -> GroupNames:
    """Those of one optimizer. Models go by their keys in the state, since a run may set them up in another order."""
    record = find_record(optimizer)
    if record is not None and len({module for module, _ in record.step.homes.values()}) == 1:
        return parameter_naming.group_names(optimizer, record.step.homes, {})
    modules: dict[tree.Path, nn.Module] = tensors.instances_of(nn.Module, state)
    labels = {original(module): ".".join(map(str, path)) for path, module in modules.items()}
    return parameter_naming.group_names(optimizer, parameter_naming.find_homes(optimizer, labels), labels)
