"""Dividing a model's experts among ranks, and running them there.

The ranks that divide one copy of the model are laid out a second time, as `expert_shard` by `expert`. Along `expert`
they hold different experts, and along `expert_shard` FSDP divides the same ones. Parameters keep their names and whole
shapes, as DTensors. A module's own forward still does the computing: it is shown this rank's experts as if there were
no others, and each row that has arrived as a token that has chosen one of them, with weight 1.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import parameter_slots
from fabric._parallel.experts import lora
from fabric._parallel.experts.exchange import Routes
from fabric._parallel.experts.find import INTERFACE
from fabric._parallel.experts.known_sizes import with_known_sizes
from fabric._parallel.mesh import Axis, Mesh
from fabric._parallel.placement import param_owners
from fabric._parallel.randomness.generators import Generators
from fabric._parallel.tensor.group import TensorGroup
from fabric.errors import UsageError


class ExpertParallel:
    """The expert axis of a job's mesh. All ranks construct it together."""

    def __init__(self, mesh: Mesh, size: int, generators: Generators) -> None:
        replicas = next(axis.size for axis in mesh.axes if axis.name == "replicate")
        shards = mesh.comm.size // (replicas * size)
        layout = Mesh(mesh.comm, [Axis("replicate", replicas), Axis("expert_shard", shards), Axis("expert", size)])
        device_mesh = layout.device_mesh()
        self.fsdp_mesh = device_mesh["replicate", "expert_shard"] if replicas > 1 else device_mesh["expert_shard"]
        """The ranks that have the same experts."""
        self._device_mesh = device_mesh["expert"]
        self._group = GroupCollectives(mesh.comm, device_mesh.get_group("expert"))
        self._partners = TensorGroup(GroupCollectives(mesh.comm, mesh.device_mesh().get_group("tensor")))
        self._batch_comm, self._generators = mesh.batch_comm, generators
        # The ranks that have an expert get the gradients of all losses between them, but FSDP divides the sum by their
        # own number. Its `set_gradient_divide_factor` has no effect on a group of one rank.
        self._gradient_factor = self.fsdp_mesh.size() / mesh.loss_count

    # Set-up

    def replace_forward(self, module: nn.Module, name: str) -> None:
        """Called before activation checkpointing, which must recompute the exchange too."""
        experts = lora.without_adapters(module)
        experts.forward = partial(self._forward, experts.forward, module, name, inspect.signature(experts.forward))
        if experts is not module:
            module.forward = partial(_skip_adapters, module.forward, experts)

    def split_parameters(self, module: nn.Module) -> None:
        """Keep this rank's experts, which moves them to the device. Every rank has all, and needs no message."""
        for parameter, slots in param_owners(module).items():
            own = parameter.detach().chunk(self._group.size)[self._group.rank]
            own = own.clone(memory_format=torch.contiguous_format)
            shard = nn.Parameter(DTensor.from_local(own, self._device_mesh, [Shard(0)]), parameter.requires_grad)
            for owner, name in slots:
                parameter_slots(owner)[name] = shard

    # Forward

    @torch.compiler.disable  # the shapes follow the routing
    def _forward(
        self,
        forward: Callable[..., Tensor],
        module: nn.Module,
        name: str,
        signature: inspect.Signature,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not _is_split(lora.without_adapters(module)):
            return forward(*args, **kwargs)
        arguments = _three_tensors(name, signature.bind(*args, **kwargs))
        if self._partners.collectives.size == 1:
            return self._mix(forward, module, *arguments)
        # Tensor partners have the same tokens, so each sends a part of them. Their group divides the last dimension.
        own = self._mix(forward, module, *(self._partners.scatter(argument.T).T for argument in arguments))
        return self._partners.gather(own.T, len(arguments[0])).T.contiguous()

    def _mix(
        self, forward: Callable[..., Tensor], module: nn.Module, tokens: Tensor, indices: Tensor, weights: Tensor
    ) -> Tensor:
        """For each token, the weighted sum of its experts' results."""
        routes = Routes(indices, lora.without_adapters(module).num_experts, self._group)
        rows, chosen, sizes = routes.send(tokens), routes.experts, routes.sizes
        if not len(rows):  # the backward pass must still reach this rank's exchanges and its reduction
            rows, chosen, sizes = rows.sum(0, keepdim=True), chosen.new_zeros(1), [1, *sizes[1:]]
        with self._as_own_experts(module), with_known_sizes(forward, sizes, rows):
            results = forward(rows, chosen[:, None].to(indices.dtype), weights.new_ones(len(rows), 1))
        results = routes.bring_back(results[: len(routes.experts)])
        return (results * weights[..., None]).sum(1).to(results.dtype)

    @contextmanager
    def _as_own_experts(self, module: nn.Module) -> Iterator[None]:
        """A context in which the module has only this rank's experts, as plain tensors."""
        with ExitStack() as stack:

            def replace(owner: nn.Module, name: str, tensor: Tensor) -> None:
                slots = parameter_slots(owner)
                stack.callback(slots.update, {name: slots[name]})
                slots[name] = tensor

            for parameter, slots in param_owners(module).items():
                own = self._to_local(parameter)
                for owner, name in slots:
                    replace(owner, name, own)
            wrappers = list(lora.wrappers(module))
            for layer in (*wrappers, lora.without_adapters(module)):
                stack.callback(setattr, layer, "num_experts", layer.num_experts)
                layer.num_experts //= self._group.size
            for wrapper in wrappers:
                lora.add_updates(wrapper, self._group, replace)
            if self._batch_comm.size > 1:  # these ranks keep one random state, and here draw for different rows
                stack.callback(self._generators.join, self._generators.fork(self._batch_comm.rank))
            yield

    def _to_local(self, parameter: Any) -> Tensor:
        own = parameter.to_local()
        if own.grad_fn is not None and self._gradient_factor != 1:
            own.register_hook(partial(torch.mul, other=self._gradient_factor))
        return own


def _is_split(experts: nn.Module) -> bool:
    """False inside `fabric.full_parameters`, where each rank has all experts."""
    return is_sharded(next(experts.parameters()))


def _skip_adapters(forward: Callable[..., Tensor], experts: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """The forward of peft's layer around split experts, whose own forward adds the adapters."""
    return (experts if _is_split(experts) else forward)(*args, **kwargs)


def _three_tensors(name: str, call: inspect.BoundArguments) -> tuple[Tensor, ...]:
    arguments = (*call.args, *call.kwargs.values())
    if len(arguments) == 3 and all(isinstance(argument, Tensor) and argument.dim() == 2 for argument in arguments):
        tokens, indices, weights = arguments
        if len(tokens) == len(indices) and indices.shape == weights.shape and not indices.is_floating_point():
            return arguments
    given = [f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value) for value in arguments]
    raise UsageError(f"{name!r} was called with {', '.join(given)}. {INTERFACE} The indices are integers.")
