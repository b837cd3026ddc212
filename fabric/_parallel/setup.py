"""The one pipeline that sets a module up, under every strategy.

    convert -> move -> check and broadcast -> parallelize -> check again -> materialize -> gradient sync -> relink

A strategy takes part at two points: `parallelize` changes the module, and `grad_sync` says how its gradients are
reduced. Any stage may replace parameters, so the pipeline reports which one took the place of which, and the
optimizers are pointed at the new ones. Parts of the module that were set up earlier are hidden from every stage.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core import seeds
from fabric._core.precision import Precision
from fabric._core.shards import is_sharded
from fabric._core.torch_private import (
    BatchNorm,
    child_slots,
    is_managed_by_fsdp,
    parameter_slots,
    uncompiled,
    without_wrapper_names,
)
from fabric._parallel import init, placement, sharded_random
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Mesh
from fabric._parallel.placement import Slot
from fabric._parallel.rank_random import RankRandom
from fabric._quantization import setup as quantization
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError


class Parallelism(Protocol):
    """What the pipeline needs of a strategy. `Strategy` documents each member."""

    accelerator: Accelerator
    precision: Precision
    shards_model: bool
    sync_module_states: bool
    offloads_to_cpu: bool
    replicas_differ: bool

    @property
    def comm(self) -> Communicator: ...
    @property
    def mesh(self) -> Mesh: ...
    @property
    def rank_random(self) -> RankRandom: ...
    @property
    def root_device(self) -> torch.device: ...
    def parallelize(self, module: nn.Module) -> nn.Module: ...
    def grad_sync(self, module: nn.Module) -> GradSync: ...


@dataclass(frozen=True)
class SetupResult:
    """A module that has been through the pipeline."""

    entry: nn.Module
    """What a forward calls: the module, or a compiled form of it."""
    grad_sync: GradSync
    successors: dict[Tensor, Tensor]
    """Each parameter that was replaced, with the one that took its place."""
    removed: dict[Tensor, str]
    """Each parameter that has no successor, with the name that it had."""


def setup_module(
    strategy: Parallelism, entry: nn.Module, move: bool, earlier: Collection[GradSync], sync_batchnorm: bool = True
) -> SetupResult:
    """Set up a module, which may be compiled. `earlier` are the modules that were set up before."""
    comm, device, module = strategy.comm, strategy.root_device, uncompiled(entry)
    with comm.call("setup"), _earlier_parts_hidden(module, earlier) as has_hidden_parts, ExitStack() as stack:
        before = _Parameters(module)
        entry = _replaced(entry, strategy.precision.convert_module(module), "convert_module")
        module = uncompiled(entry)
        quantization.prepare_layers(module, device, move=move and not strategy.shards_model)
        if move and not strategy.shards_model:  # a model that is to be sharded may not fit on the device yet
            placement.move(module, device)
        # XLA shards tensors that have values, so its strategy materializes the module itself.
        initial = None if device.type == "xla" else stack.enter_context(init.InitialValues(module))
        if strategy.sync_module_states:
            placement.sync_module_states(module, comm)
        needs_init = any(tensor.is_meta for tensor in placement.named_tensors(module).values())
        set_up_batch_norm(strategy, module, sync_batchnorm)  # first, so that an activation checkpoint goes around it

        entry = _replaced(entry, strategy.parallelize(module), "parallelize_fn")
        module = uncompiled(entry)
        quantization.check_after_parallelize(module)
        before.tie_again(module)
        if strategy.sync_module_states and comm.size > 1:
            placement.check_same_tensors(module, comm, _SAME_PARAMETERS)
        if move and strategy.shards_model:
            placement.move(module, device)
        init.materialize(module, device, comm, strategy.offloads_to_cpu, initial)
        init.prepare_shards(module)
        _sync_random_state(strategy)
        strategy.rank_random.compare_seeds()
        if strategy.shards_model:
            sharded_random.add_hooks(module, strategy.mesh, strategy.rank_random.generators)

        grad_sync = strategy.grad_sync(module)
        grad_sync.needs_init = needs_init
        if has_hidden_parts:
            grad_sync.fix_submodules()
        return SetupResult(entry, grad_sync, *before.relink(module))


def set_up_batch_norm(strategy: Parallelism, module: nn.Module, sync: bool) -> None:
    """Have batch norm use the global batch, or this rank's own. A model without any loads no code for that."""
    if sync and not strategy.replicas_differ and strategy.mesh.loss_count > 1:
        _refuse_scripted_batch_norm(module)
    if strategy.comm.size > 1 and any(isinstance(part, BatchNorm) for part in module.modules()):
        from fabric._parallel import batch_norm

        batch_norm.set_up(module, strategy.mesh, sync, strategy.replicas_differ)


def _refuse_scripted_batch_norm(module: nn.Module) -> None:
    """TorchScript runs no Python forward. A frozen layer in eval mode, as in a perceptual loss, needs none."""
    for name, part in module.named_modules():
        is_scripted = isinstance(part, torch.jit.ScriptModule) and "BatchNorm" in getattr(part, "original_name", "")
        if is_scripted and (part.training or any(parameter.requires_grad for parameter in part.parameters())):
            raise ConfigError(
                f"The batch norm {name!r} is TorchScript, and so cannot use the global batch. Set up the model that it "
                "was made from, or pass sync_batchnorm=False to keep each rank's own statistics."
            )


_SAME_PARAMETERS = (
    "parallelize_fn must leave every rank with the same parameters, as shards or as copies. "
    "Pipeline stages, where each rank keeps other layers, are not supported."
)


def _replaced(entry: nn.Module, result: Any, source: str) -> nn.Module:
    """The new entry, after a function of the module has returned `result`."""
    if not isinstance(result, nn.Module):
        raise ConfigError(f"{source} returned {result!r}. It must return the model.")
    return entry if result is uncompiled(entry) else result


class _Parameters:
    """A module's parameters as they were before set-up, with the slots and the names that each had."""

    def __init__(self, module: nn.Module) -> None:
        self._slots: dict[Tensor, list[tuple[Slot, str]]] = {}
        for name, slot in _slots_by_name(module).items():
            self._slots.setdefault(_parameter_in(slot), []).append((slot, name))

    def _find_slots(self, module: nn.Module) -> dict[Tensor, list[Slot]]:
        """Where each parameter's successor is now: in the same slot, or else under the same name."""
        by_name = _slots_by_name(module)
        live = set(by_name.values())
        found: dict[Tensor, list[Slot]] = {}
        for parameter, places in self._slots.items():
            slots = [slot if slot in live else by_name.get(name) for slot, name in places]
            found[parameter] = [slot for slot in dict.fromkeys(slots) if slot is not None]
        return found

    def tie_again(self, module: nn.Module) -> None:
        """`parallelize_module` gives each owner of a tied parameter one of its own. Undo that where it is possible."""
        for slots in self._find_slots(module).values():
            for slot in slots[1:]:
                _tie(slots[0], slot)

    def relink(self, module: nn.Module) -> tuple[dict[Tensor, Tensor], dict[Tensor, str]]:
        """The `successors` and the `removed` of a `SetupResult`."""
        kept, successors, removed = set(module.parameters()), {}, {}
        for parameter, slots in self._find_slots(module).items():
            if parameter in kept:
                continue
            if slots:
                successors[parameter] = _parameter_in(slots[0])
            else:
                _, removed[parameter] = self._slots[parameter][0]
        return successors, removed


def _slots_by_name(module: nn.Module) -> dict[str, Slot]:
    return {
        without_wrapper_names(f"{prefix}.{name}".lstrip(".")): (owner, name)
        for prefix, owner in module.named_modules(remove_duplicate=False)
        for name, parameter in parameter_slots(owner).items()
        if parameter is not None
    }


def _parameter_in(slot: Slot) -> Any:
    owner, name = slot
    return parameter_slots(owner)[name]


def _tie(first: Slot, second: Slot) -> None:
    kept, other = _parameter_in(first), _parameter_in(second)
    if other is kept:
        return
    owner, name = second
    if _layout(kept) != _layout(other) or is_managed_by_fsdp(owner):
        raise ConfigError(
            f"parallelize_fn has untied {type(owner).__name__}.{name} from {type(first[0]).__name__}.{first[1]}. "
            "Shard both the same way, and tie them again before any fully_shard call."
        )
    parameter_slots(owner)[name] = kept


def _layout(parameter: Any) -> tuple[Any, ...]:
    sharding = (parameter.device_mesh, parameter.placements) if is_sharded(parameter) else None
    return parameter.shape, sharding


@contextmanager
def _earlier_parts_hidden(module: nn.Module, earlier: Collection[GradSync]) -> Iterator[bool]:
    """Take out of the module whatever belongs to a model that is set up already, and yield whether there was any.

    Those parts are converted, sharded and reduced once, by the model that had them first.
    """
    owned = {parameter for grad_sync in earlier for parameter in grad_sync.parameters}
    roots = {grad_sync.module for grad_sync in earlier}
    hidden: list[tuple[dict[str, Any], str, Any]] = []

    def hide(slots: dict[str, Any], name: str, stand_in: Any) -> None:
        hidden.append((slots, name, slots[name]))
        slots[name] = stand_in

    def visit(owner: nn.Module, prefix: str) -> None:
        for name, parameter in parameter_slots(owner).items():
            if parameter is not None and parameter in owned:
                _refuse_shared_shard(prefix + name, parameter)
                hide(parameter_slots(owner), name, None)
        for name, child in child_slots(owner).items():
            if child is None:
                continue
            if next(child.modules()) in roots:  # a set-up model lists its original first
                hide(child_slots(owner), name, nn.Identity())
            else:
                visit(child, f"{prefix}{name}.")

    try:
        visit(module, "")
        yield bool(hidden)
    finally:
        for slots, name, value in hidden:
            slots[name] = value


def _refuse_shared_shard(name: str, parameter: Tensor) -> None:
    if is_sharded(parameter):
        raise ConfigError(
            f"{name!r} is also part of another model, which has sharded it and alone can gather it. Set the shared "
            "module up by itself first, with fabric.setup_module(), and build both models from what that returns."
        )


def _sync_random_state(strategy: Parallelism) -> None:
    """Ranks that get the same batches have activations in common, and dropout must drop the same ones on each."""
    comm, accelerator, device = strategy.mesh.batch_comm, strategy.accelerator, strategy.root_device
    if comm.size > 1:
        on_host, on_device = comm.all_gather_object((seeds.host_state(), accelerator.random_state(device)))[0]
        seeds.set_host_state(on_host)
        accelerator.set_random_state(device, on_device)
