"""The one pipeline that sets a module up, under every strategy.

    convert -> move -> check and broadcast -> parallelize -> check again -> materialize -> gradient sync -> relink

A strategy takes part at two points: `parallelize` changes the module, and `grad_sync` says how its gradients are
reduced. Any stage may replace parameters, so the pipeline reports which one took the place of which, and the
optimizers are pointed at the new ones. Parts of the module that were set up earlier are hidden from every stage.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.process import seeds
from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import (
    BatchNorm,
    child_slots,
    is_managed_by_fsdp,
    parameter_slots,
    uncompiled,
)
from fabric._parallel import placement
from fabric._parallel.grad_sync import GradSync
from fabric._parallel.mesh import Mesh
from fabric._parallel.placement import Slot, parameter_in, slots_by_name
from fabric._parallel.randomness.rank_random import RankRandom
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision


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
        if quantization := placement.quantization_for(module):
            quantization.prepare_layers(module, device, move=move and not strategy.shards_model)
        if move and not strategy.shards_model:  # a model that is to be sharded may not fit on the device yet
            placement.move(module, device)
        fill = _take_initial_values(strategy, module, stack)
        if strategy.sync_module_states:
            placement.sync_module_states(module, comm)
        set_up_batch_norm(strategy, module, sync_batchnorm)  # first, so that an activation checkpoint goes around it

        entry = _replaced(entry, strategy.parallelize(module), "parallelize_fn")
        module = uncompiled(entry)
        if quantization:
            quantization.check_after_parallelize(module)
        before.tie_again(module)
        if strategy.sync_module_states and comm.size > 1:
            placement.check_same_tensors(module, comm, _SAME_PARAMETERS)
        if move and strategy.shards_model:
            placement.move(module, device)
        # `parallelize_fn` may have added the first empty parameter.
        fill = fill or _take_initial_values(strategy, module, stack)
        needs_init = fill is not None and fill(module)
        _sync_random_state(strategy)
        strategy.rank_random.compare_seeds()
        if strategy.shards_model:
            _prepare_shards(strategy, module)

        grad_sync = strategy.grad_sync(module)
        grad_sync.needs_init = needs_init
        if has_hidden_parts:
            grad_sync.fix_submodules()
        return SetupResult(entry, grad_sync, *before.relink(module))


def _take_initial_values(
    strategy: Parallelism, module: nn.Module, stack: ExitStack
) -> Callable[[nn.Module], bool] | None:
    """If the module was built empty, the function that fills it once it is sharded, and says whether values lack."""
    if not placement.has_empty_tensors(module):
        return None
    from fabric._setup import materialize

    comm, device = strategy.comm, strategy.root_device
    if device.type == "xla" and strategy.shards_model:  # XLA shards only tensors that have values
        lacks_values = materialize.materialize(module, torch.device("cpu"), comm)
        return lambda _: lacks_values
    initial = stack.enter_context(materialize.InitialValues(module, device))
    return lambda sharded: materialize.materialize(sharded, device, comm, strategy.offloads_to_cpu, initial)


def _prepare_shards(strategy: Parallelism, module: nn.Module) -> None:
    """Make `load_state_dict`, `nn.init` and dropout do to a sharded model what they do to a plain one."""
    from fabric._parallel.randomness import cpu_shards, sharded_dropout
    from fabric._parallel.sharded import state_dicts

    state_dicts.accept_full_tensors(module)
    cpu_shards.serve(module)
    sharded_dropout.add_hooks(module, strategy.mesh, strategy.rank_random.generators)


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
        for name, slot in slots_by_name(module).items():
            self._slots.setdefault(parameter_in(slot), []).append((slot, name))

    def _find_slots(self, module: nn.Module) -> dict[Tensor, list[Slot]]:
        """Where each parameter's successor is now: in the same slot, or else under the same name."""
        by_name = slots_by_name(module)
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
                successors[parameter] = parameter_in(slots[0])
            else:
                _, removed[parameter] = self._slots[parameter][0]
        return successors, removed


def _tie(first: Slot, second: Slot) -> None:
    kept, other = parameter_in(first), parameter_in(second)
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
