"""Following a script's training: where its models lie, what each tensor is for, and when two steps are over."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fabric._core.tensors import shards, tree
from fabric._core.tensors.torch_private import inner_tensors
from fabric._estimate.patching import around, replace
from fabric._estimate.result import Estimate, Part
from fabric._estimate.tensors.ledger import Allocation, Ledger
from fabric._estimate.tensors.storages import GPU, HOST, allocation_of
from fabric._estimate.torch_private import FSDPParamGroup, swap_data
from fabric._parallel import placement
from fabric._parallel.optimizers.step import parameters_of, state_of
from fabric._setup import deferred
from fabric.errors import UsageError
from fabric.fabric import Fabric
from fabric.strategies import Strategy, ZeROStrategy

STEPS = 2
"""An optimizer's state exists only from the end of its first step."""
_MOST_STEPS = 20
"""Where one optimizer ends the run, although another has not stepped twice."""


class Training:
    """Calls `finish` with the estimate once every optimizer has made two steps."""

    def __init__(self, ledger: Ledger, finish: Callable[[Estimate], None]) -> None:
        self._ledger, self._finish = ledger, finish
        self._strategy: Strategy | None = None
        self._sent_at_steps: weakref.WeakKeyDictionary[Optimizer, list[int]] = weakref.WeakKeyDictionary()
        self.steps = 0
        """The most steps that any optimizer has made."""

    def install(self) -> None:
        replace(deferred, "deferring", nullcontext)  # here no model takes memory
        around(Fabric, "setup", self._set_up)
        around(Optimizer, "__init__", self._construct_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for name in ("unshard", "wait_for_unshard"):
            around(FSDPParamGroup, name, partial(self._allocating, Part.GATHERED_WEIGHTS))
        around(FSDPParamGroup, "post_backward", partial(self._allocating, Part.GRADIENTS))
        around(Fabric, "clip_gradients", partial(self._allocating, Part.GRADIENTS))

    def _allocating(self, part: Part, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._ledger.allocating(part):
            return function(*args, **kwargs)

    def _set_up(self, setup: Any, fabric: Fabric, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Set up a model that is whole on the GPU, since DTensor would leave the shards of a host's tensor there."""
        if not isinstance(module, nn.Module):
            return setup(fabric, module, *args, **kwargs)
        self._strategy = fabric.strategy
        with self._ledger.ignoring_peak():
            _replace_meta_tensors(module)
            on_gpu = _allocations(_tensors_of(module))
            if fabric.strategy.shards_model:
                placement.move(module, GPU)
            moved = _allocations(_tensors_of(module)) - on_gpu
            with self._ledger.allocating(Part.GRADIENTS):  # which leaves DDP's buckets
                result = setup(fabric, module, *args, **kwargs)
            kept = _allocations(_tensors_of(result[0] if isinstance(result, tuple) else result))
            for allocation in moved - kept:
                self._ledger.leave_out(allocation)
        for allocation in on_gpu | kept:
            allocation.part = Part.PARAMETERS
        return result

    def _construct_optimizer(self, construct: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        self._sent_at_steps[optimizer] = []

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._ledger.part = Part.OPTIMIZER_TEMPORARIES
        for allocation in _allocations(parameter.grad for parameter in parameters_of(optimizer)):
            allocation.part = Part.GRADIENTS

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._ledger.part = Part.ACTIVATIONS
        for allocation in _allocations(leaf for _, leaf in tree.leaves(list(state_of(optimizer).values()))):
            allocation.part = Part.OPTIMIZER_STATE
        sent = self._sent_at_steps.setdefault(optimizer, [])
        sent.append(self._ledger.sent)
        self.steps = max(self.steps, len(sent))
        if self.steps == _MOST_STEPS or all(len(other) >= STEPS for other in self._sent_at_steps.values()):
            self._finish(self._estimate(sent[-1] - sent[-2]))

    def _estimate(self, sent: int) -> Estimate:
        if (strategy := self._strategy) is None:
            raise UsageError("It trains a model that was not given to fabric.setup(), and so is on no device.")
        layout, precision = strategy.describe_layout(), strategy.precision.precision
        sharding = strategy.shards_model, isinstance(strategy, ZeROStrategy)
        return Estimate(layout, strategy.world_size, precision, *sharding, self._ledger.parts_at_peak(), sent)


def _replace_meta_tensors(module: nn.Module) -> None:
    """Set-up would compute their initial values. They are swapped, so that ties and optimizers still point to them."""
    for tensor in _tensors_of(module):
        if tensor.is_meta:
            swap_data(tensor, torch.empty_like(tensor, device=HOST, requires_grad=tensor.requires_grad))


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _allocations(values: Iterable[Any]) -> set[Allocation]:
    """The GPU's memory behind these tensors, which may be sharded or quantized."""
    local = (shards.to_local(value) for value in values if isinstance(value, Tensor))
    found = (allocation_of(plain) for tensor in local for plain in inner_tensors(tensor))
    return {allocation for allocation in found if allocation is not None}
