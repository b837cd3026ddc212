"""Giving values to a model that was built empty or on the meta device, and naming what was left without any.

Before the model is sharded, `InitialValues` sets aside a deferred tensor for each empty parameter, as its *source*.
Afterwards `materialize` fills each rank's shards from rank 0's sources.

Memory that gets no values is filled with set bits, which is NaN in every floating-point type. So whatever gives a
tensor values later, by any means, also shows that it has them, and `check_initialized` needs no record of that.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.process import progress_bar
from fabric._core.tensors import quantized, shards, torch_private
from fabric._core.tensors.flat import as_bytes
from fabric._core.tensors.torch_private import buffer_slots, parameter_slots
from fabric._parallel.placement import Slot, is_empty, keep_tied, named_tensors, parameter_in, slots_by_name
from fabric._quantization import empty_weights
from fabric._setup import deferred, postponed_draws, replay
from fabric._setup.deferred import DeferredTensor
from fabric._setup.replay import UNINITIALIZED_BYTE, DirectRead, Fill
from fabric.errors import ConfigError, FabricError, UsageError

Sources = dict[Tensor, DeferredTensor]
"""For each of a model's empty tensors, the deferred one that has its values."""


class InitialValues:
    """Takes the deferred parameters out of a module, and leaves meta parameters, which FSDP and DTensor can shard.

    Other deferred tensors, such as buffers, are given their values at once.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        if deferred.is_deferring():
            raise UsageError("Call fabric.setup() after the block of init_module(empty_init=True), not inside it.")
        sources: Sources = {
            tensor: tensor if isinstance(tensor, DeferredTensor) else deferred.unwritten(tensor.shape, tensor.dtype)
            for tensor in named_tensors(module).values()
            if is_empty(tensor)
        }
        sources |= empty_weights.float_sources(module, deferred.unwritten)
        _reset_parameters(module, sources)
        _compute_all_but_parameters(module, sources, device)

        slots = {name: slot for name, slot in slots_by_name(module).items() if parameter_in(slot) in sources}
        self._by_name = {name: sources[parameter_in(slot)] for name, slot in slots.items()}
        self._by_slot = {slot: sources[parameter_in(slot)] for slot in slots.values()}
        self._originals = {slot: parameter_in(slot) for slot in slots.values()}
        self._stand_ins = {parameter: _on_meta(parameter) for parameter in set(self._originals.values())}
        for (owner, name), parameter in self._originals.items():
            parameter_slots(owner)[name] = self._stand_ins[parameter]
        self._written = {
            name: stand_in
            for name, slot in slots.items()
            if (stand_in := parameter_in(slot)) is not self._originals[slot] and _is_written(self._by_name[name])
        }

    def __enter__(self) -> "InitialValues":
        return self

    def __exit__(self, *_: object) -> None:
        """If set-up has failed, put the parameters back, so that another attempt does not find their values gone."""
        for (owner, name), parameter in self._originals.items():
            if parameter_slots(owner).get(name) is self._stand_ins[parameter]:
                parameter_slots(owner)[name] = parameter

    def find(self, module: nn.Module) -> dict[Slot, DeferredTensor]:
        """The source of each parameter that is still empty, after `parallelize_fn` may have moved or replaced it."""
        for name, stand_in in self._written.items():
            if torch_private.version(stand_in):
                raise ConfigError(
                    f"parallelize_fn has changed {name!r} in place, which has no effect: a model that was built empty "
                    "has no values yet. Make the change before fabric.setup(), or after it."
                )
        found: dict[Tensor, tuple[Slot, DeferredTensor]] = {}
        for name, slot in slots_by_name(module).items():
            source = self._by_slot.get(slot, self._by_name.get(name))
            if source is not None and parameter_in(slot).is_meta:
                found.setdefault(parameter_in(slot), (slot, source))
        return dict(found.values())


def _on_meta(parameter: Tensor) -> Tensor:
    if parameter.is_meta:
        return parameter
    meta = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device="meta")
    return deferred.in_role_of(parameter, meta)


def _is_written(source: DeferredTensor) -> bool:
    return source.record.writer is not None or source.record.memory is not None


def _reset_parameters(model: nn.Module, sources: Sources) -> None:
    """Record each `reset_parameters` that no constructor has run, from the innermost modules outwards.

    Such a method applies to all that is not loaded. Any other applies only to what was unwritten. It has not run if:

    - it was assigned to its module;
    - it is not torch's, and a parameter of its module is unwritten;
    - it is not torch's, and it writes to a matrix, while all matrices in its module are still as they were made.
    """
    unwritten = {tensor for tensor, source in sources.items() if not _is_written(source)}
    unloaded = {tensor for tensor, source in sources.items() if not source.record.is_loaded}
    nothing_is_loaded = len(unloaded) == len(sources) and any(isinstance(tensor, DeferredTensor) for tensor in sources)
    as_made = _parameters_as_made(model, sources)
    for module in _children_first(model):
        if (reset := torch_private.initializer(module)) is None:
            continue
        has_not_run = any(reset is attribute for attribute in vars(module).values())
        if not _is_torchs(reset):
            has_not_run |= not unwritten.isdisjoint(module.parameters(recurse=False))
            matrices: set[Tensor] = {parameter for parameter in module.parameters() if parameter.dim() > 1}
            if matrices <= as_made and not has_not_run:
                has_not_run = _would_write(module, reset, sources, matrices & unloaded)
        if has_not_run and nothing_is_loaded:  # a vector such as `torch.ones(n)` has had memory from the start
            unloaded.update(parameter for parameter in module.parameters(recurse=False) if parameter.dim() < 2)
        wanted = unloaded if has_not_run else unwritten
        if wanted and not wanted.isdisjoint(named_tensors(module).values()):
            sources |= {
                tensor: new for tensor, new in _record_reset(module, reset, sources).items() if tensor in wanted
            }


def _would_write(module: nn.Module, reset: Any, sources: Sources, tensors: set[Tensor]) -> bool:
    if not tensors:
        return False
    try:
        results = _record_reset(module, reset, sources)
    except Exception:  # it needs arguments, or is abstract, and so was not meant for set-up
        return False
    return any(results[tensor].record.writes > sources[tensor].record.writes for tensor in tensors)


def _parameters_as_made(model: nn.Module, sources: Sources) -> set[Tensor]:
    """The parameters that nothing has written to, but for the one write with which torch's layers initialise theirs."""
    return {
        parameter
        for layer in model.modules()
        for parameter in layer.parameters(recurse=False)
        if parameter in sources and (record := sources[parameter].record).memory is None
        if record.writes == (1 if _is_torchs(torch_private.initializer(layer)) else 0)
    }


def _is_torchs(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.")


def _record_reset(module: nn.Module, reset: Any, sources: Sources) -> Sources:
    """Run `reset` with a deferred copy in the place of each tensor, and return each tensor with its copy."""
    places = [
        (slots, name, tensor)
        for owner in module.modules()
        for slots in (parameter_slots(owner), buffer_slots(owner))
        for name, tensor in slots.items()
        if tensor is not None
    ]
    copies = {
        tensor: deferred.in_role_of(tensor, sources[tensor].clone() if tensor in sources else deferred.holding(tensor))
        for _, _, tensor in places
    }
    try:
        for slots, name, tensor in places:
            slots[name] = copies[tensor]
        with torch.no_grad(), deferred.deferring():
            reset()
        results = [(tensor, slots[name]) for slots, name, tensor in places]  # it may have assigned new tensors
    finally:
        for slots, name, tensor in places:
            slots[name] = tensor
    return {tensor: new if isinstance(new, DeferredTensor) else deferred.holding(new) for tensor, new in results}


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _compute_all_but_parameters(module: nn.Module, sources: Sources, device: torch.device) -> None:
    """Give values to buffers, attributes, the items of lists and dicts, and the parts of torchao's weights."""
    computed: dict[Tensor, Tensor] = {}
    holders: list[Any] = [vars(weight) for weight in module.parameters() if quantized.is_wrapper(weight)]
    for owner in module.modules():
        holders += [vars(owner), *(value for value in vars(owner).values() if type(value) in (list, dict))]
    for holder in holders:  # a module's dict of buffers is one of them
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
                continue
            if value not in computed and isinstance(source := sources.get(value, value), DeferredTensor):
                computed[value] = source.give_memory().to(device if value.is_meta else value.device)
            holder[key] = computed.get(value, value)


def materialize(
    module: nn.Module,
    device: torch.device,
    comm: Communicator,
    offload: bool = False,
    initial: InitialValues | None = None,
) -> bool:
    """Give empty tensors memory and rank 0's values, and return whether any still lacks values.

    With `offload`, shards get their memory on the CPU.
    """
    by_slot = (initial or InitialValues(module, device)).find(module)
    packed = empty_weights.by_parameter(module)
    shapes = {slot: packed.get(parameter_in(slot), parameter_in(slot)).shape for slot in by_slot}
    sources = {slot: source for slot, source in by_slot.items() if shapes[slot] == source.shape}
    # Quantizing a weight takes all of it, so no rank can read just its shard.
    reads, written = _agree(sources, comm, whole=[slot for slot in sources if parameter_in(slot) in packed])
    filled_by_reads = {parameter_in(slot) for slot in reads}

    def allocate(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        allocated = torch.empty_like(tensor, device="cpu" if offload and shards.is_sharded(tensor) else device)
        if tensor not in filled_by_reads:
            as_bytes(shards.to_local(allocated).data).fill_(UNINITIALIZED_BYTE)
        return allocated

    empty_weights.allocate_unsharded(module, allocate)
    with keep_tied(module):
        torch_private.map_module_tensors(module, allocate)
    comm.run_or_raise_all(lambda: _read_shards(module, reads, comm.rank))
    packed = empty_weights.by_parameter(module)  # which are new ones now
    for slot in written:
        parameter, values = parameter_in(slot), _from_rank_zero(slot, sources[slot], device, comm)
        if parameter in packed:
            empty_weights.fill(packed[parameter], values)
        else:
            DirectRead(values)(parameter)
    complete = {parameter_in(slot) for slot in reads}
    return any(_is_uninitialized(tensor) for tensor in named_tensors(module).values() if tensor not in complete)


def _agree(
    sources: dict[Slot, DeferredTensor], comm: Communicator, whole: list[Slot]
) -> tuple[dict[Slot, DirectRead], list[Slot]]:
    """The parameters of which each rank reads or draws its own shard, and those that rank 0 computes.

    The ranks may have had other seeds, or run other code. So all take rank 0's fills, and a file only if all have it.
    """
    slots = list(sources)
    own = [None if slot in whole else replay.direct_read(sources[slot].operand()) for slot in slots]
    fills = [read if read and isinstance(read.origin, Fill) else None for read in own]
    in_files = {index for index, read in enumerate(own) if read and not fills[index]}
    fills, is_written = comm.broadcast((fills, [_is_written(source) for source in sources.values()]))
    in_files = in_files.intersection(*comm.all_gather_object(in_files))
    chosen = [own[index] if index in in_files else fill for index, fill in enumerate(fills)]
    reads = {slot: read for slot, read in zip(slots, chosen, strict=True) if read}
    return reads, [slot for slot, written in zip(slots, is_written, strict=True) if written and slot not in reads]


def _read_shards(module: nn.Module, reads: dict[Slot, DirectRead], rank: int) -> None:
    targets = {parameter_in(slot): read for slot, read in reads.items()}
    random = {tensor: read for tensor, read in targets.items() if isinstance(read.origin, Fill) and read.origin.seed}
    for parameter in postponed_draws.eligible(module).intersection(random) if random else ():
        random[parameter].origin.check()
        postponed_draws.postpone(parameter, targets.pop(parameter))
    with progress_bar.showing(rank):
        for parameter in progress_bar.track("Loading", targets, Tensor.numel):
            targets[parameter](parameter)


def _from_rank_zero(slot: Slot, source: DeferredTensor, device: torch.device, comm: Communicator) -> Tensor:
    def full_tensor() -> Tensor:
        if comm.rank != 0:
            return torch.empty(source.shape, dtype=source.dtype, device=device)
        try:
            return source.compute().to(device).contiguous()
        except FabricError:
            raise
        except Exception as error:
            name = f"{type(slot[0]).__name__}.{slot[1]}"
            raise UsageError(f"The initialisation of {name} fails now that it is run: {error}") from error

    values = comm.run_or_raise_all(full_tensor)
    comm.broadcast_coalesced([values])
    return values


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
