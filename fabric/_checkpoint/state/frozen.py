"""Noticing a resume onto other frozen weights than those that the checkpoint's filter left out.

A run that forgets to load its base model, or loads another one, would otherwise go on with no error. So a checkpoint
keeps a checksum of each frozen parameter that it leaves out: the sum of its bits, read as integers. Unlike those of
`divergence.py`, it does not depend on the order of the elements, and so it is the same however the tensor is sharded.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fabric._checkpoint.state.omissions import Omissions
from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards, tree
from fabric._core.tensors.flat import as_bytes
from fabric._core.tensors.torch_private import without_wrapper_names
from fabric._step.module import original
from fabric.errors import CheckpointError

Checksums = dict[tree.Path, tuple[str, int]]
"""For the path of each parameter in the state, its dtype and its sum."""
_MAX_CHUNK = 2**20


def checksums(
    state: Mapping[str, Any], omissions: Omissions, comm: Communicator, skipped: Collection[Tensor] = frozenset()
) -> Checksums:
    """Those of the frozen parameters that were left out of the state's modules. All ranks call this."""
    parameters = {
        (key, without_wrapper_names(name)): parameter
        for key in omissions.names
        if isinstance(state.get(key), nn.Module)
        for name, parameter in original(state[key]).named_parameters()
        if not parameter.requires_grad and parameter not in skipped and _has_plain_values(parameter)
    }
    omitted = {key: omissions.inside((key,)) for key in omissions.names}
    own = {
        (path, _shard_number(parameter)): (str(parameter.dtype), _sum_of_bits(shards.to_local(parameter)))
        for path, parameter in parameters.items()
        if path[1] in omitted[path[0]]
    }
    by_shard: dict[Any, tuple[str, int]] = {}
    for theirs in reversed(comm.all_gather_object(own)):  # of a shard that several ranks hold, the lowest rank's counts
        by_shard |= theirs
    totals: Checksums = {}
    for (path, _), (dtype, part) in by_shard.items():
        totals[path] = dtype, totals.get(path, (dtype, 0))[1] + part
    return totals


def check_unchanged(
    name: str, state: Mapping[str, Any], omissions: Omissions, loaded: Collection[Tensor], comm: Communicator
) -> None:
    """Raise on all ranks unless the live parameters are those that the checkpoint `name` has left out.

    Those that will be `loaded` under another name are not compared, nor is one that now has another dtype.
    """
    if not omissions.checksums:
        return
    changed = []
    for path, (dtype, total) in checksums(state, omissions, comm, loaded).items():
        saved_dtype, saved_total = omissions.checksums.get(path, (None, None))
        if dtype == saved_dtype and total != saved_total:
            changed.append(path)
    if changed:
        raise CheckpointError(
            f"{name} leaves out frozen weights, and {len(changed)} of them had other values when it was saved, such as "
            f"{tree.show_path(changed[0], 'state')}. Load the same pretrained weights first, with fabric.load_raw(). "
            "To go on with the present ones, pass strict=False."
        )


def _has_plain_values(parameter: Tensor) -> bool:
    local = shards.to_local(parameter)
    is_plain = type(local) in (Tensor, nn.Parameter) and parameter.layout == torch.strided
    has_values = not local.is_meta and local.device.type != "xla"
    return is_plain and has_values and local.is_floating_point() and local.element_size() > 1


def _shard_number(tensor: Any) -> tuple[int, ...]:
    """A value that is equal on the ranks that hold the same shard."""
    if not shards.is_sharded(tensor):
        return ()
    axes = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return tuple(coordinate for coordinate, placement in axes if not placement.is_replicate())


def _sum_of_bits(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    bits = as_bytes(tensor.detach().contiguous()).view(torch.int32 if tensor.element_size() > 2 else torch.int16)
    chunk_size = min(max(bits.numel() // 4, 1), _MAX_CHUNK)  # a sum makes a copy of its chunk in 64 bits
    return int(torch.stack([chunk.sum() for chunk in bits.split(chunk_size)]).sum())
