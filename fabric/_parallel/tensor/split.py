"""Tensor parallelism from a plan: splitting layers, and reducing the gradients of the rest.

The ranks of a tensor group get the same batch. Whatever the plan does not name is computed in full by each of them, so
its gradients are equal without being sent.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors import shards, torch_private
from fabric._parallel.mesh import Mesh
from fabric._parallel.placement import param_owners
from fabric._parallel.sharded.grad_sync import DTensorGradSync
from fabric._parallel.tensor import local_layers, plan_checks
from fabric._parallel.tensor.group import TensorGroup
from fabric._parallel.tensor.latent_attention import SharedRotaryKey
from fabric._parallel.tensor.plan import Plan, Split, check_plan, splits_of_plan, splits_of_transformers
from fabric.errors import ConfigError, UsageError


class TensorParallel:
    """The layers of one model that are still to be split. A plan that cannot work is refused before any is."""

    def __init__(
        self, model: nn.Module, mesh: DeviceMesh, comm: Communicator, plan: Plan | None, experts: Collection[nn.Module]
    ) -> None:
        self._mesh, self._group = mesh, TensorGroup(GroupCollectives(comm, mesh.get_group()))
        if hasattr(model, "tensor_plan"):
            plan = check_plan(model.tensor_plan)
        splits = splits_of_transformers(model, bool(experts)) if plan is None else splits_of_plan(model, plan)
        self._layers = {layer: split for module, outer in splits.items() for layer, split in _layers_in(module, outer)}
        for layer, split in self._layers.items():
            plan_checks.check_layer(layer, split, mesh.size())
        plan_checks.check_heads(model, splits, mesh.size())
        self._watched = {} if plan is None else splits

    def watch_first_forward(self, model: nn.Module) -> None:
        """Called once the layers are split. A plan of transformers' own is known to fit its model."""
        if self._watched:
            plan_checks.watch_first_forward(model, self._watched)

    def split_layers(self, block: nn.Module) -> None:
        """Split the layers in a block, which moves this rank's part of them to the device."""
        before = [(slots, parameter.requires_grad) for parameter, slots in param_owners(block).items()]
        for layer in list(block.modules()):
            if (split := self._layers.pop(layer, None)) is None:
                continue
            if local_layers.can_split(layer, split.style, self._mesh.size()):
                local_layers.split(layer, split.style, self._mesh, self._group)
            else:  # every rank has the whole weight, and needs no message to take its part
                parallelize_module(layer, self._mesh, split.style, src_data_rank=None)
        for slots, requires_grad in before:  # the styles make new parameters, and some forget which were frozen
            first, *tied = [torch_private.parameter_slots(owner)[name] for owner, name in slots]
            first.requires_grad_(requires_grad)
            if any(getattr(other, "placements", None) != getattr(first, "placements", None) for other in tied):
                names = [name for name, p in block.named_parameters() if any(p is other for other in (first, *tied))]
                raise ConfigError(
                    f"{' and '.join(map(repr, names))} are tied, but tensor_plan splits them in different ways. Name "
                    "neither, or give the embedding 'embedding_rowwise' and the head 'colwise_gather_output'."
                )
            for owner, name in slots:
                torch_private.parameter_slots(owner)[name] = first


def _layers_in(module: Any, split: Split) -> Iterator[tuple[nn.Module, Split]]:
    """The module itself or, if peft has wrapped it, the layers in it that hold the dimension that is split."""
    children = torch_private.child_slots(module)
    if isinstance(split.style, SharedRotaryKey):  # which acts on the output, that of any adapter included
        layers = [module]
    elif "modules_to_save" in children:
        layers = [module.original_module, *module.modules_to_save.values()]
    elif "base_layer" not in children:
        layers = [module]
    elif "lora_A" not in children or getattr(module, "lora_variant", None):
        raise ConfigError(
            f"{split.name!r} has an adapter that is not plain LoRA, which tensor parallelism cannot split. "
            "Use plain LoRA, or `shard` in place of `tensor`."
        )
    else:
        adapters = module.lora_B if isinstance(split.style, ColwiseParallel) else module.lora_A
        layers = [module.base_layer, *adapters.values()]
    return ((layer, split) for layer in layers)


class TensorParallelGradSync(DTensorGradSync):
    """Averages over the data ranks alone. The first backward pass checks that this is enough."""

    def __init__(self, module: nn.Module, mesh: Mesh, accumulate_unsharded: bool = False) -> None:
        super().__init__(module, mesh, accumulate_unsharded)
        self._plain_comm, self._tensor_comm = mesh.data_comm, mesh.comm_along(["tensor"])
        self._unchecked = {name: p for name, p in module.named_parameters() if p.requires_grad and not _is_split(p)}

    @override
    def after_backward(self, may_reduce: bool) -> bool:
        is_reduced = super().after_backward(may_reduce)
        if is_reduced and self._unchecked:
            parameters, self._unchecked = self._unchecked, {}
            self._check_equal_gradients(parameters)
        return is_reduced

    @torch.no_grad()
    def _check_equal_gradients(self, parameters: dict[str, nn.Parameter]) -> None:
        """A layer that the plan leaves whole, but that sees only this rank's heads, gets a part of its gradient."""
        grads = {name: shards.to_local(p.grad) for name, p in parameters.items() if p.grad is not None}
        comm = self._tensor_comm
        own = {name: (grad.sum().item(), grad.norm().item()) for name, grad in grads.items()}
        ranks = comm.all_gather_object(own)
        differing = [name for name in own if _differ([theirs.get(name, (0.0, 0.0)) for theirs in ranks])]
        # The ranks of another tensor group may hold other shards, and all must raise.
        if found := sorted({name for names in self._mesh.comm.all_gather_object(differing) for name in names}):
            raise UsageError(
                f"The ranks of a tensor group have different gradients for {found[:4]}, which the plan leaves whole. "
                "If these lie between a colwise and a rowwise layer, as a norm of each head does, give them the style "
                "'replicated_with_grad_allreduce'. Otherwise the ranks got different data or random numbers: use "
                "fabric.data_rank, not global_rank, to split data and to seed, and between those two layers draw for a "
                "tensor that is whole only inside `with fabric.shared_rng():`."
            )


def _is_split(parameter: Any) -> bool:
    return shards.is_sharded(parameter) and not {"tensor", "expert"}.isdisjoint(parameter.device_mesh.mesh_dim_names)


def _differ(sums_and_norms: list[tuple[float, float]]) -> bool:
    """Whether gradients differ by far more than kernels that are not deterministic could make them."""
    sums, norms = zip(*sums_and_norms, strict=True)
    return max(max(sums) - min(sums), max(norms) - min(norms)) > 0.02 * max(norms)
