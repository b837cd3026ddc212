"""`Fabric.full_parameters` for a sharded model: for the length of a block, it is the plain model again.

Each shard is replaced by a plain parameter with all of its values, and the hooks of FSDP and of tensor parallelism do
nothing. When the block ends, each rank copies its part of those values back. A loss that was computed in the block
keeps its parameters alive, and their gradients are averaged and added to the shards' when its backward pass ends.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from fabric._core.tensors import shards
from fabric._core.tensors.torch_private import FSDP_MANAGED_FLAG, MODULE_CONVERSION, parameter_slots, version
from fabric._parallel.mesh import Mesh
from fabric._parallel.placement import Slot, param_owners
from fabric._parallel.sharded import gathering
from fabric._parallel.sharded.fsdp_hooks import Unit
from fabric._parallel.sharded.refusals import run_users_hooks
from fabric._parallel.unwrap import plain_class, without_hooks
from fabric._quantization.sharded_weight import sharded_weights
from fabric.errors import UsageError

_PARALLEL_HOOKS = ("torch.distributed.fsdp", "torch.distributed.tensor", Unit.__module__)
STAND_INS = WeakIdKeyDictionary()
"""Each trainable whole parameter that is still alive, with its shard."""


class FullParameters:
    """The whole parameters that stand in for the shards of one set-up module."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._modules = set(model.modules())
        """The model's own, without those of any set-up model inside it."""
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if shards.is_sharded(p)}
        self._open: list[nn.Module] = []
        """The module of each block that is open."""
        self._gradients: dict[Tensor, Tensor] = {}
        """By shard, what the backward pass under way has given its whole parameters."""
        self.on_gradient: Callable[[Tensor], None] = lambda shard: None
        """Called with the shard when one of its whole parameters has got a gradient."""

    @property
    def is_open(self) -> bool:
        """Whether some of the model's parameters are whole."""
        return bool(self._open)

    @property
    def covers_model(self) -> bool:
        """Whether all of them are."""
        return self._model in self._open

    def overlaps(self, module: nn.Module) -> bool:
        """Whether any module has a part in common with the model, unless all of that is whole already."""
        return not self.covers_model and not self._modules.isdisjoint(module.modules())

    def check_covers_model(self) -> None:
        """Called before a forward of the model in a block."""
        if not self.covers_model:
            raise UsageError(
                f"fabric.full_parameters() was given a part of this model ({type(self._open[0]).__name__}), so only "
                "that part can run in its block. Pass the whole model, or call the model after the block."
            )

    def refuse_if_open(self, action: str) -> None:
        """Raise if `action`, which needs the shards or their gradients, comes inside a block."""
        if self._open:
            raise UsageError(
                f"{action} cannot run inside fabric.full_parameters(), since the gradients belong to the shards. "
                "Compute the loss in the block, and clear gradients, run backward and step outside it."
            )

    # The block

    @contextmanager
    def of(self, module: nn.Module) -> Iterator[None]:
        """Make whole those parameters of this model that lie in `module`."""
        if self._names.keys() <= set(module.parameters()):
            module = self._model
        own = [inner for inner in module.modules() if inner in self._modules]
        slots = {shard: places for shard, places in param_owners(module).items() if shard in self._names}
        comm = self._mesh.comm
        with comm.call("full_parameters"):
            names = [self._names[shard] for shard in slots]
            comm.checked_all_gather(names, describe=lambda: names, advice="Give it the same module on every rank.")
            wholes = {shard: self._gather(shard) for shard in slots}
        before = {shard: (version(shard), _local_bytes(shard).clone()) for shard in slots}

        self._open.append(module)
        try:
            for shard, whole in wholes.items():
                _put(whole, slots[shard])
            with without_hooks(own, _PARALLEL_HOOKS), self._attributes_replaced(own), self._gradients_lent(wholes):
                yield
            for shard, whole in wholes.items():
                self._check_fits(whole, shard, slots[shard])
                self._check_unchanged(shard, *before.pop(shard))
            with comm.call("full_parameters"):
                comm.broadcast_coalesced(wholes.values())
        finally:  # after an error too, when the other ranks may be elsewhere and each keeps its own edits
            self._open.pop()
            for shard, whole in wholes.items():
                _put(shard, slots[shard])
                _copy_back(whole, shard)
            for weight in (weight for inner in own for weight in sharded_weights(inner).values()):
                weight.forget_gathered()

    @torch.inference_mode(False)  # DTensor cannot gather in that mode
    def _gather(self, shard: Tensor) -> Tensor:
        values = gathering.full_tensor(shard, self._mesh.comm)
        whole = nn.Parameter(values.clone(), shard.requires_grad)  # a plain tensor that shares nothing with the shard
        if whole.requires_grad:
            whole.register_hook(partial(run_users_hooks, shard))
            whole.register_post_accumulate_grad_hook(partial(self._take_gradient, shard))
            STAND_INS[whole] = shard
        return whole

    def _check_fits(self, whole: Tensor, shard: Tensor, slots: list[Slot]) -> None:
        if whole.shape != shard.shape or any(parameter_slots(owner).get(name) is not whole for owner, name in slots):
            raise UsageError(
                f"{self._names[shard]!r} was replaced or resized inside fabric.full_parameters(), but only new values "
                "can reach its shards. Write into it, as in p.copy_(values), or make the change before set-up."
            )

    def _check_unchanged(self, shard: Tensor, old_version: int, old_bytes: Tensor) -> None:
        if version(shard) != old_version or not torch.equal(_local_bytes(shard), old_bytes):
            raise UsageError(
                f"The shard of {self._names[shard]!r} was changed inside fabric.full_parameters(), through an "
                "optimizer or a variable from before the block, and the whole parameter would overwrite that. Take "
                "parameters from the model inside the block, or make the change outside it."
            )

    @contextmanager
    def _attributes_replaced(self, modules: list[nn.Module]) -> Iterator[None]:
        """Replace what would treat the modules as sharded.

        `zero_grad` would leave the shards' gradients to pile up, and FSDP's `to` expects shards. While FSDP's flag is
        set, transformers' `generate` waits for the other ranks after each token.
        """
        with ExitStack() as stack:
            for module in modules:
                methods = {
                    "zero_grad": lambda *args, **kwargs: self.refuse_if_open("model.zero_grad()"),
                    MODULE_CONVERSION: partial(getattr(plain_class(module), MODULE_CONVERSION), module),
                }
                for name in methods.keys() - vars(module).keys():
                    vars(module)[name] = methods[name]
                    stack.callback(vars(module).pop, name)
                if vars(module).get(FSDP_MANAGED_FLAG):
                    vars(module)[FSDP_MANAGED_FLAG] = False
                    stack.callback(vars(module).update, {FSDP_MANAGED_FLAG: True})
            yield

    @contextmanager
    def _gradients_lent(self, wholes: dict[Tensor, Tensor]) -> Iterator[None]:
        """Give each whole parameter its shard's gradient, which stays sharded, so that it can be read and clipped."""
        lent = {shard: shard.grad.to(wholes[shard].device) for shard in wholes if shard.grad is not None}
        with torch.inference_mode(False):
            accumulators = [get_gradient_edge(wholes[shard]).node for shard in lent if wholes[shard].requires_grad]
        with ExitStack() as stack:
            for accumulator in accumulators:
                stack.enter_context(accumulator.register_prehook(lambda _: self.refuse_if_open("A backward pass")))
            for shard, gradient in lent.items():
                wholes[shard].grad = gradient
                stack.callback(_return_gradient, wholes[shard], shard)
            yield

    # The backward pass of a loss from a block

    def stand_ins_for(self, inputs: list[Any]) -> list[Tensor]:
        """The whole parameters that autograd differentiates in place of the shards among `inputs`."""
        wanted = set(inputs)
        return [whole for whole, shard in STAND_INS.items() if shard in wanted]

    def _take_gradient(self, shard: Tensor, whole: Any) -> None:
        self.refuse_if_open("A backward pass")
        gradient, whole.grad = whole.grad, None
        self._gradients[shard] = self._gradients[shard] + gradient if shard in self._gradients else gradient
        self.on_gradient(shard)

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        """Called once FSDP has finished a backward pass. What a rank has not used counts as zero there."""
        gradients, self._gradients = self._gradients, {}
        if not gradients:
            return
        comm = self._mesh.data_comm
        used = set().union(*comm.all_gather_object({self._names[shard] for shard in gradients}))
        for shard in [shard for shard, name in self._names.items() if name in used]:
            if shard in gradients:
                gradient = gradients.pop(shard).contiguous()
            else:
                gradient = torch.zeros(shard.shape, dtype=shard.dtype, device=comm.device)
            comm.average_(gradient)
            own = shards.shard_like(gradient, shard)
            shard.grad = own if shard.grad is None else shard.grad.add_(own)


def _local_bytes(shard: Tensor) -> Tensor:
    """This rank's values, in a form in which NaN equals itself."""
    return shards.to_local(shard).detach().contiguous().view(-1).view(torch.uint8)


def _put(parameter: Tensor, slots: list[Slot]) -> None:
    for owner, name in slots:
        parameter_slots(owner)[name] = parameter


def _return_gradient(whole: Tensor, shard: Any) -> None:
    gradient, whole.grad = whole.grad, None
    if gradient is None:
        shard.grad = None
    elif gradient is not shard.grad and shard.grad is not None:  # a new one, or the device's copy of an offloaded one
        own = gradient if shards.is_sharded(gradient) else shards.shard_like(gradient, shard)
        shards.to_local(shard.grad).copy_(shards.to_local(own))


def _copy_back(whole: Tensor, shard: Tensor) -> None:
    if whole.shape == shard.shape:
        shard.requires_grad_(whole.requires_grad)
        shards.to_local(shard).data.copy_(whole.detach()[shards.slices(shards.shard_bounds(shard))])
