"""One state dict for ranks whose replicas differ, as under SlowMo: the average of theirs, matched by key.

Ranks may hold different entries, because an optimizer has no state for a parameter that got no gradient on its rank.
A floating-point tensor is averaged over the ranks that have it. Anything else, such as a step count, comes from the
first rank that has it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fabric._checkpoint.format import tensors
from fabric._comm.communicator import Communicator
from fabric._core.tensors import quantized, tree


@dataclass(frozen=True)
class _Spec:
    """Describes a tensor to be averaged. Tied weights have one spec, with the path of the first."""

    path: tree.Path
    shape: torch.Size
    dtype: torch.dtype


class _Placeholder:
    """Stands for a tensor in the outline of a state dict. Unlike a dataclass, it is a leaf of that tree."""

    def __init__(self, spec: _Spec) -> None:
        self.spec = spec


def average_over_ranks(state_dict: Any, comm: Communicator) -> Any:
    """The average of the ranks' state dicts, on every rank. All ranks call this."""
    own_leaves = dict(tree.leaves(state_dict))
    specs: dict[Tensor, _Spec] = {}

    def outline(path: tree.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if quantized.is_quantized_wrapper(leaf) and len(path) == 1:  # a model's frozen weight, equal on all ranks
            return tensors.to_device(leaf, tensors.CPU)
        if not leaf.is_floating_point() or not leaf.dim() or leaf.layout != torch.strided:
            return leaf.detach().cpu()
        return _Placeholder(specs.setdefault(leaf, _Spec(path, leaf.shape, leaf.dtype)))

    outlines = comm.all_gather_object(tree.map_leaves(outline, state_dict))
    specs_by_rank = [{leaf.spec for _, leaf in tree.leaves(one) if isinstance(leaf, _Placeholder)} for one in outlines]

    @functools.cache
    def average(spec: _Spec) -> Tensor:
        total = torch.zeros(spec.shape, dtype=torch.float64, device=comm.device)
        device = comm.device
        if spec in specs_by_rank[comm.rank]:
            total.copy_(own_leaves[spec.path].detach())
            device = own_leaves[spec.path].device
        comm.all_reduce_(total, "sum")
        return total.div_(sum(spec in theirs for theirs in specs_by_rank)).to(device, spec.dtype)

    def fill(path: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, _Placeholder):
            return average(leaf.spec)
        own = own_leaves.get(path)
        return tensors.to_device(leaf, own.device) if isinstance(leaf, Tensor) and isinstance(own, Tensor) else leaf

    return tree.map_leaves(fill, functools.reduce(_union, outlines))


def _union(first: Any, second: Any) -> Any:
    """`first`, with the entries that only `second` has."""
    if first is None:
        return second
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return tree.rebuild(first, [(key, _union(first.get(key), second.get(key))) for key in {**first, **second}])
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return tree.rebuild(first, list(enumerate(map(_union, first, second))))
    return first
