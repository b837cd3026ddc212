"""Getting a module onto its device with rank 0's weights, while tied parameters stay tied."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.tensors import torch_private
from fabric._core.tensors.quantized import has_quantized_layers, is_quantized
from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import buffer_slots, inner_tensors, parameter_slots, without_wrapper_names
from fabric.errors import ConfigError

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its attributes."""


def slots_by_name(module: nn.Module) -> dict[str, Slot]:
    """Every slot that holds a parameter, under each name that it has without wrappers such as `torch.compile`'s."""
    return {
        without_wrapper_names(f"{prefix}.{name}".lstrip(".")): (owner, name)
        for prefix, owner in module.named_modules(remove_duplicate=False)
        for name, parameter in parameter_slots(owner).items()
        if parameter is not None
    }


def parameter_in(slot: Slot) -> Any:
    """The parameter that a slot holds now."""
    owner, name = slot
    return parameter_slots(owner)[name]


def param_owners(module: nn.Module) -> dict[Tensor, list[Slot]]:
    """Each parameter, with every slot that holds it. A tied parameter has several."""
    found: dict[Tensor, list[Slot]] = {}
    for slot in dict.fromkeys(slots_by_name(module).values()):
        found.setdefault(parameter_in(slot), []).append(slot)
    return found


def is_deferred(tensor: Any) -> bool:
    """Whether this tensor was made under `init_module(empty_init=True)`, and has a record in place of its values."""
    return type(tensor).__name__ == "DeferredTensor"  # its module is imported only by a job that builds empty


def is_empty(tensor: Tensor) -> bool:
    """Whether this tensor waits for set-up to give it memory."""
    return tensor.is_meta or is_deferred(tensor)


def has_empty_tensors(module: nn.Module) -> bool:
    """Whether any parameter or buffer is empty, or any of the tensors inside a quantized one."""
    return any(is_empty(part) for tensor in _tensors(module) for part in inner_tensors(tensor))


def _tensors(module: nn.Module) -> list[Tensor]:
    """The module's parameters and buffers, tied ones repeated, in a third of the time that naming them takes."""
    slots = [own for owner in module.modules() for own in (parameter_slots(owner), buffer_slots(owner))]
    return [tensor for own in slots for tensor in own.values() if tensor is not None]


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers by name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def persistent_buffers(module: nn.Module) -> dict[str, Slot]:
    """The buffers that are in the state dict, by name. The others are caches or constants, and may differ by rank."""
    return {
        f"{prefix}.{name}".lstrip("."): (owner, name)
        for prefix, owner in module.named_modules()
        for name in torch_private.persistent_buffer_names(owner)
    }


@contextmanager
def keep_tied(module: nn.Module) -> Iterator[None]:
    """Tie parameters again after the block. Some moves give each owner of a tied parameter a new one of its own."""
    tied = [slots for slots in param_owners(module).values() if len(slots) > 1]
    yield
    for first, *others in tied:
        for owner, name in others:
            parameter_slots(owner)[name] = parameter_in(first)


def quantization_for(module: nn.Module) -> ModuleType | None:
    """Set-up's steps for quantized layers, if the module has any."""
    if not has_quantized_layers(module):
        return None
    from fabric._quantization import setup

    return setup


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module to the device. Meta tensors have nothing to move, and shards are where their strategy put them."""

    def stays(tensor: Tensor) -> bool:
        return tensor.is_meta or is_sharded(tensor)

    tensors = _tensors(module)
    is_there = all(type(tensor) in (Tensor, nn.Parameter) and tensor.device == device for tensor in tensors)
    if not (is_there and torch_private.moves_only_its_slots(module)):
        with keep_tied(module):
            # A model that transformers has quantized may refuse its own `to`.
            if any(stays(tensor) or is_quantized(tensor) for tensor in tensors):
                torch_private.map_module_tensors(module, lambda tensor: tensor if stays(tensor) else tensor.to(device))
            else:
                module.to(device)
    if quantization := quantization_for(module):
        quantization.move_hidden_scales(module)


def sync_module_states(module: nn.Module, comm: Communicator) -> None:
    """Check that all ranks have built the same module, and give them rank 0's values."""
    if comm.size == 1:
        return
    tensors = named_tensors(module)
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(
                f"{name!r} is a {type(tensor).__name__}, which cannot be copied between ranks. Run one forward first."
            )
        if is_sharded(tensor):
            raise ConfigError(
                f"{name!r} is a DTensor, which cannot be copied between ranks. Build the model unsharded (in "
                "transformers, without tp_plan), and let set-up shard it: with a strategy such as 'tensor=2', which "
                "uses the model's own plan, or in ModelParallelStrategy's parallelize_fn."
            )
    check_same_tensors(tensors, comm, "Build the same model on every rank.")
    dense = [tensor for tensor in tensors.values() if not tensor.is_meta and not tensor.is_sparse]
    if quantization := quantization_for(module):
        dense += quantization.hidden_scales(module)
    comm.broadcast_coalesced(plain for tensor in dense for plain in inner_tensors(tensor))


def check_same_tensors(tensors: dict[str, Tensor], comm: Communicator, advice: str) -> None:
    """Raise on all ranks unless their `named_tensors` have the same names, shapes and dtypes."""
    lines = [_describe(name, tensor) for name, tensor in tensors.items()]
    comm.checked_all_gather(lines, describe=lambda: lines, advice=advice)


def _describe(name: str, tensor: Tensor) -> str:
    facts = [f"{name} is {tensor.dtype} of shape {list(tensor.shape)}"]
    if not tensor.requires_grad:
        facts.append("frozen")
    if tensor.is_meta:
        facts.append("meta")
    if is_sharded(tensor):
        facts.append(f"placed as {list(tensor.placements)}")  # type: ignore[attr-defined]
    return ", ".join(facts)
