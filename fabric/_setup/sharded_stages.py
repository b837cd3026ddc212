"""The stages of set-up for a model that was built empty, is sharded, or has ranks that get the same batches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fabric._core.process import seeds
from fabric._parallel.grad_sync import GradSync
from fabric.strategies import Strategy


def take_initial_values(strategy: Strategy, module: nn.Module, stack: ExitStack) -> Callable[[nn.Module], bool]:
    """Returns the function that fills an empty module once it is sharded, and says whether values are missing."""
    from fabric._setup import materialize

    comm, device = strategy.comm, strategy.root_device
    if device.type == "xla" and strategy.shards_model:  # XLA shards only tensors that have values
        lacks_values = materialize.materialize(module, torch.device("cpu"), comm)
        return lambda _: lacks_values
    initial = stack.enter_context(materialize.InitialValues(module, device))
    return lambda sharded: materialize.materialize(sharded, device, comm, strategy.offloads_to_cpu, initial)


def sync_random_state(strategy: Strategy) -> None:
    """Ranks that get the same batches have activations in common, and dropout must drop the same ones on each."""
    comm, accelerator, device = strategy.mesh.batch_comm, strategy.accelerator, strategy.root_device
    on_host, on_device = comm.all_gather_object((seeds.host_state(), accelerator.random_state(device)))[0]
    seeds.set_host_state(on_host)
    accelerator.set_random_state(device, on_device)


def prepare_shards(strategy: Strategy, module: nn.Module) -> None:
    """Make `load_state_dict`, `nn.init`, an EMA and the like treat a sharded model as a plain one, or raise."""
    from fabric._parallel.randomness import cpu_shards, sharded_dropout
    from fabric._parallel.sharded import mixed_lists, partial_values, resize_guard, row_writes, state_dicts

    state_dicts.accept_full_tensors(module)
    resize_guard.refuse_resizing(module)
    cpu_shards.serve(module)
    mixed_lists.serve(module)
    partial_values.serve(module)
    row_writes.serve(module)
    sharded_dropout.add_hooks(module, strategy.mesh, strategy.rank_random.generators)


def allow_part_calls(strategy: Strategy, grad_sync: GradSync) -> None:
    """Have a submodule gather its weights when the loop calls it by itself."""
    from fabric._parallel.sharded.grad_sync import DTensorGradSync

    def wrap_forward(function: Callable[..., Any], name: str) -> Callable[..., Any]:
        if grad_sync.needs_init:
            from fabric._setup.materialize import check_initialized

            check_initialized(grad_sync.module)
            grad_sync.needs_init = False
        return grad_sync.wrap_forward(function, name)

    if isinstance(grad_sync, DTensorGradSync):
        grad_sync.allow_part_calls(wrap_forward, strategy.precision)
