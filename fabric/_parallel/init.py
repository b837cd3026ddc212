"""Giving values to the parameters of a model that was built empty, and naming what was left without any.

A parameter's values come from the first of these that it has:

1. A file that was loaded before set-up. Each rank reads its own shard.
2. A `reset_parameters` that the user has written or assigned, and that the constructor has not run.
3. The record of its constructor (`deferred`), as rank 0 has it. Each rank draws its own shard where it can
   (`direct_reads`). Otherwise rank 0 replays one tensor at a time, or a few small ones, and broadcasts them.
4. Any `reset_parameters` of its modules, as for a model that was built under `torch.device("meta")`.

New memory is filled with set bits, which is NaN in every floating-point type. So whatever gives a tensor values, by any
means, also shows that it has them, and `check_initialized` needs no record of who wrote what.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from fabric._comm.communicator import Communicator
from fabric._core import quantized, shards, torch_private, tree
from fabric._core.flat import as_bytes
from fabric._core.torch_private import buffer_slots, parameter_slots, without_wrapper_names
from fabric._parallel import deferred, dtensor_random, full_weights
from fabric._parallel.deferred import DeferredTensor
from fabric._parallel.direct_reads import DirectRead, RandomFill
from fabric._parallel.placement import Slot, keep_tied, named_tensors
from fabric._parallel.replay import UNINITIALIZED_BYTE
from fabric._quantization import empty
from fabric._quantization.empty import EmptyWeights
from fabric.errors import ConfigError, FabricError, UsageError

_BUCKET_BYTES = 2**18


class InitialValues:
    """Takes the deferred parameters out of a module, and leaves meta parameters, which FSDP and DTensor can shard.

    Deferred buffers and attributes, and the tensors inside a quantized weight, are given their values at once.
    """

    def __init__(self, module: nn.Module) -> None:
        self._by_slot: dict[Slot, DeferredTensor] = {}
        self._by_name: dict[str, DeferredTensor] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        for full_name, (owner, name) in _slots(module):
            if isinstance(parameter := parameter_slots(owner)[name], DeferredTensor):
                self._by_slot[owner, name] = self._by_name[full_name] = parameter
        for (owner, name), parameter in self._by_slot.items():
            if parameter not in self._stand_ins:
                meta = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
                self._stand_ins[parameter] = deferred.plain_like(parameter, meta)
            parameter_slots(owner)[name] = self._stand_ins[parameter]
        for owner in module.modules():
            for slots in (buffer_slots(owner), vars(owner)):
                for name, value in list(slots.items()):
                    if isinstance(value, DeferredTensor):
                        slots[name] = deferred.values(value)
        for weight in filter(quantized.is_quantized_wrapper, module.parameters()):
            inner, _ = torch_private.unwrap_subclass(weight)
            vars(weight).update(
                {name: deferred.values(t) for name, t in inner.items() if isinstance(t, DeferredTensor)}
            )

    def __enter__(self) -> "InitialValues":
        return self

    def __exit__(self, *_: object) -> None:
        """If set-up has failed, put the parameters back, so that another attempt does not find their values gone."""
        for (owner, name), parameter in self._by_slot.items():
            if parameter_slots(owner).get(name) is self._stand_ins[parameter]:
                parameter_slots(owner)[name] = parameter

    def find(self, module: nn.Module) -> tuple[dict[str, DeferredTensor], bool]:
        """The source of each parameter that is still on the meta device, by its present name.

        Also whether any source is lost, because `parallelize_fn` has changed its parameter's name or shape.
        """
        sources: dict[Tensor, DeferredTensor] = {}
        for full_name, (owner, name) in _slots(module):
            parameter = parameter_slots(owner)[name]
            source = self._by_slot.get((owner, name), self._by_name.get(full_name))
            if source is not None and source.shape == parameter.shape:
                sources.setdefault(parameter, source)
        self._check_unchanged()
        found = {name: sources[p] for name, p in module.named_parameters() if p.is_meta and p in sources}
        return found | empty.take_sources(module), len(set(sources.values())) < len(self._stand_ins)

    def _check_unchanged(self) -> None:
        for name, source in self._by_name.items():
            if torch_private.version(self._stand_ins[source]) and deferred.describe(source).is_written:
                raise ConfigError(
                    f"parallelize_fn has changed {name!r} in place, which has no effect: a model that was built empty "
                    "has no values yet. Make the change before fabric.setup(), or after it."
                )


def _slots(module: nn.Module) -> Iterator[tuple[str, Slot]]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name, parameter in parameter_slots(owner).items():
            if parameter is not None:
                yield without_wrapper_names(f"{prefix}.{name}".lstrip(".")), (owner, name)


class _Plan(NamedTuple):
    """How the sources are used, by the names of their parameters."""

    direct_reads: dict[str, DirectRead]
    loaded: set[str]
    written: set[str]
    own_resets: set[str]
    """The names of the submodules that have the second source of this file's list."""


def materialize(
    module: nn.Module,
    device: torch.device,
    comm: Communicator,
    offload: bool = False,
    initial: InitialValues | None = None,
) -> None:
    """Give meta tensors memory and rank 0's values. With `offload`, shards get their memory on the CPU."""
    sources, any_lost = (initial or InitialValues(module)).find(module)
    names = {name for name, tensor in named_tensors(module).items() if tensor.is_meta}
    if not names:
        return
    plan = _plan(module, sources, comm)

    def allocate(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        allocated = torch.empty_like(tensor, device="cpu" if offload and shards.is_sharded(tensor) else device)
        as_bytes(shards.to_local(allocated).data).fill_(UNINITIALIZED_BYTE)
        return allocated

    empty.allocate_unsharded(module, allocate)
    with keep_tied(module):
        torch_private.map_module_tensors(module, allocate)
    tensors, packed = named_tensors(module), EmptyWeights(module)
    names = {name for name in names if tensors[name] not in packed.scales}
    # Quantizing a weight takes all of it.
    reads = {name: read for name, read in plan.direct_reads.items() if tensors[name] not in packed}
    comm.run_or_raise_all(lambda: _read_shards(tensors, reads))
    replayed = {name: source for name, source in sources.items() if name in plan.written and name not in reads}
    for bucket in _buckets(replayed):
        _replay(bucket, tensors, packed, device, comm)

    # A parameter that has taken the place of a lost one must not pass for initialised with a layer's default values.
    unwritten = {tensors[name] for name in names - plan.written if name in sources or not any_lost}
    unloaded = {tensors[name] for name in names - plan.loaded}
    for name, submodule in _children_first(module):
        _reset_parameters(submodule, unloaded if name in plan.own_resets else unwritten, packed, device, comm)
    comm.broadcast_coalesced(buffer for buffer in module.buffers() if not shards.is_sharded(buffer))


def _plan(module: nn.Module, sources: dict[str, DeferredTensor], comm: Communicator) -> _Plan:
    """The ranks may have had other seeds, or run other code. Rank 0 decides."""
    records = {name: deferred.describe(source) for name, source in sources.items()}
    callers = set().union(*{id(record.callers): record.callers for record in records.values()}.values())
    reads = {name: record.direct_read for name, record in records.items() if record.direct_read is not None}
    random_fills = {name: read for name, read in reads.items() if isinstance(read.origin, RandomFill)}
    own = _Plan(
        direct_reads=random_fills,
        loaded={name for name, record in records.items() if record.is_loaded},
        written={name for name, record in records.items() if record.is_written},
        own_resets={name for name, submodule in _children_first(module) if _has_own_reset(submodule, callers)},
    )
    plan = comm.broadcast(own)
    in_files_on_all = set.intersection(*comm.all_gather_object(reads.keys() - random_fills.keys()))
    plan.direct_reads.update({name: read for name, read in reads.items() if name in in_files_on_all})
    return plan


def _has_own_reset(module: nn.Module, already_run: set[CodeType]) -> bool:
    reset = torch_private.initializer(module)
    if reset is None:
        return False
    if any(reset is attribute for attribute in vars(module).values()):  # assigned to this one module
        return True
    function = inspect.unwrap(reset)
    is_torchs = (getattr(function, "__module__", None) or "").startswith("torch.")
    return not is_torchs and getattr(function, "__code__", None) not in already_run


def _read_shards(tensors: dict[str, Tensor], reads: dict[str, DirectRead]) -> None:
    for name, read in reads.items():
        read.read_into(shards.to_local(tensors[name]).data, shards.slices(shards.shard_bounds(tensors[name])))


def _buckets(sources: dict[str, DeferredTensor]) -> list[dict[str, DeferredTensor]]:
    """A large tensor has a bucket of its own. Small ones, such as biases, share one, and so share its collectives."""
    buckets: list[dict[str, DeferredTensor]] = []
    size = 0
    for name, source in sources.items():
        if not buckets or size + source.nbytes > _BUCKET_BYTES:
            buckets.append({})
            size = 0
        buckets[-1][name] = source
        size += source.nbytes
    return buckets


def _replay(
    sources: dict[str, DeferredTensor],
    tensors: dict[str, Tensor],
    packed: EmptyWeights,
    device: torch.device,
    comm: Communicator,
) -> None:
    """Rank 0 computes the full values of these sources, and each rank keeps its shards."""

    def full_tensor(name: str, source: DeferredTensor) -> Tensor:
        if comm.rank != 0:
            return torch.empty(source.shape, dtype=source.dtype, device=device)
        try:
            return deferred.values(source).to(device).contiguous()
        except FabricError:
            raise
        except Exception as error:
            raise UsageError(f"The initialisation of {name!r} fails now that it is run: {error}") from error

    full = comm.run_or_raise_all(lambda: {name: full_tensor(name, source) for name, source in sources.items()})
    comm.broadcast_coalesced(full.values())
    for name, values in full.items():
        _fill(tensors[name], values, packed)


def _fill(tensor: Tensor, values: Tensor, packed: EmptyWeights) -> None:
    """Keep this rank's shard of the full values."""
    if tensor in packed:
        packed.fill(tensor, values)
    else:
        shards.to_local(tensor).data.copy_(values[shards.slices(shards.shard_bounds(tensor))])


def prepare_shards(module: nn.Module) -> None:
    """Make the ways in which a plain model is given values after set-up work on a sharded one too."""
    sharded = [tensor for tensor in named_tensors(module).values() if shards.is_sharded(tensor)]
    if sharded:
        full_weights.accept_full_tensors(module)
    if any(shards.to_local(tensor).is_cpu for tensor in sharded):
        dtensor_random.register()


def _reset_parameters(
    module: nn.Module, uninitialized: set[Tensor], packed: EmptyWeights, device: torch.device, comm: Communicator
) -> None:
    """Run the module's initializer on full tensors, and keep this rank's shard of each that had no values."""
    reset = torch_private.initializer(module)
    if reset is None or not uninitialized:
        return
    own = set(named_tensors(module).values())
    if own.isdisjoint(uninitialized):
        return
    full_copies = _FullCopies(own, packed, device)
    with torch.no_grad(), torch.device(device), full_copies:
        reset()
    written = {tensor: values for tensor, values in full_copies.made.items() if tensor in uninitialized}
    comm.broadcast_coalesced(written.values())
    for tensor, values in written.items():
        _fill(tensor, values, packed)


def check_initialized(module: nn.Module) -> None:
    """Raise if a tensor still holds the bytes that `materialize` filled it with."""
    names = [repr(name) for name, tensor in named_tensors(module).items() if _is_uninitialized(tensor)]
    if names:
        more = " and more" if len(names) > 8 else ""
        raise UsageError(
            f"{', '.join(names[:8])}{more} was built empty, and was neither initialised nor loaded. Initialise all of "
            "it in its constructor under fabric.init_module(empty_init=True), give its module a reset_parameters() "
            "method, or load it with fabric.load_raw() or fabric.load() first."
        )


def _is_uninitialized(tensor: Tensor) -> bool:
    values = max(torch_private.inner_tensors(shards.to_local(tensor)), key=Tensor.numel)  # not a weight's scales
    if values.is_floating_point():
        return bool(values.isnan().any())
    return values.numel() > 0 and values.is_contiguous() and bool((as_bytes(values) == UNINITIALIZED_BYTE).all())


def _children_first(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _children_first(child, f"{path}.{name}")
    yield path, module


class _FullCopies(TorchFunctionMode):
    """Gives each operation a full copy in place of a module's tensor, so that no value depends on the sharding."""

    def __init__(self, tensors: set[Tensor], packed: EmptyWeights, device: torch.device) -> None:
        super().__init__()
        self._tensors, self._packed, self._device = tensors, packed, device
        self.made: dict[Tensor, Tensor] = {}
        """Each tensor that has been used, with its copy."""

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map_tensors(self._copy_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if tensor in self._tensors and tensor not in self.made:
            if tensor in self._packed:
                self.made[tensor] = self._packed.stand_in(tensor, self._device)
            else:
                self.made[tensor] = shards.full_tensor(tensor).detach().to(self._device, copy=True)
        return self.made.get(tensor, tensor)
