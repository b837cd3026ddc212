"""Which dtype each of a model's parameters and buffers has under a precision, and converting them to it."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors import torch_private
from fabric._core.tensors.quantized import is_quantized
from fabric._core.tensors.torch_private import buffer_slots, parameter_slots

HALF_DTYPES = (torch.float16, torch.bfloat16)
_LIBRARY_BASES = {"transformers.modeling_utils": "PreTrainedModel", "diffusers.models.modeling_utils": "ModelMixin"}
_DTYPE_BEFORE_LOAD = "_fabric_dtype_before_load"


def library_models(module: nn.Module) -> list[nn.Module]:
    """The models of transformers and diffusers in a module, each before those that it contains."""
    bases = _library_bases()
    return [inner for inner in module.modules() if isinstance(inner, bases)]


def _library_bases() -> tuple[type, ...]:
    return tuple(getattr(sys.modules[path], name) for path, name in _LIBRARY_BASES.items() if path in sys.modules)


def convert_trainable(module: nn.Module) -> None:
    """Make fp32 what is trained in 16 bits. A weight that was frozen after `widen_for_load` gets its dtype back."""
    frozen: dict[Tensor, torch.dtype] = {}
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            dtype = vars(parameter).pop(_DTYPE_BEFORE_LOAD, None)
            # Statistics stay as they were loaded, and their weights must match them.
            if dtype is not None and not parameter.requires_grad and "running_mean" not in buffer_slots(layer):
                frozen[parameter] = dtype
    convert_tensors(module, frozen)
    convert_tensors(module, dict.fromkeys(_to_train_in_fp32(module), torch.float32))


def widen_for_load(module: nn.Module, tensors: Collection[Tensor]) -> None:
    """Do ahead of time, for these tensors, what `convert_trainable` would do to the module as it is now."""
    widened = _to_train_in_fp32(module).intersection(tensors)
    for tensor in widened:
        vars(tensor)[_DTYPE_BEFORE_LOAD] = tensor.dtype
    convert_tensors(module, dict.fromkeys(widened, torch.float32))


def _to_train_in_fp32(module: nn.Module) -> set[Tensor]:
    """The 16-bit tensors that mixed precision needs in fp32, since a small update would be rounded away.

    These are the trainable weights and the buffers of their layers. A normalization layer has one dtype for all of its
    tensors, so a frozen weight follows a trainable bias, and statistics that have no weights follow the model.
    """
    found: set[Tensor] = {parameter for parameter in module.parameters() if is_trained_in_16_bits(parameter)}
    if not found:
        return found
    for layer in module.modules():
        own = set(layer.parameters(recurse=False))
        is_trained, has_statistics = not found.isdisjoint(own), "running_mean" in buffer_slots(layer)
        if is_trained or (has_statistics and not own):
            found.update(layer.buffers(recurse=False))
        if is_trained and (has_statistics or isinstance(layer, nn.LayerNorm | nn.GroupNorm)):
            found.update(own)
    return {tensor for tensor in found if tensor.dtype in HALF_DTYPES}


def is_trained_in_16_bits(parameter: Tensor) -> bool:
    """Whether this is a trainable fp16 or bf16 weight. A quantized one only claims to have such a dtype."""
    return parameter.requires_grad and parameter.dtype in HALF_DTYPES and not is_quantized(parameter)


def convert_tensors(module: nn.Module, dtypes: dict[Tensor, torch.dtype]) -> None:
    """Give some of a module's tensors another dtype. Parameters stay the same objects, and so stay tied."""
    dtypes = {tensor: dtype for tensor, dtype in dtypes.items() if tensor.dtype != dtype}
    dtypes |= {tensor.grad: dtype for tensor, dtype in dtypes.items() if tensor.is_leaf and tensor.grad is not None}
    if dtypes:
        with _tensors_hidden(module, _is_uncastable):
            torch_private.map_module_tensors(module, lambda tensor: tensor.to(dtypes.get(tensor, tensor.dtype)))


def convert_all(module: nn.Module, dtype: torch.dtype, exceptions: dict[Tensor, torch.dtype]) -> None:
    """`module.to(dtype)`, except for some tensors that get another dtype, and those that it would spoil."""
    metrics, is_quantized_model = _metrics(module), any(map(is_quantized, module.parameters()))
    with _tensors_hidden(module, lambda tensor: tensor in exceptions or _is_uncastable(tensor)):
        if metrics and dtype in HALF_DTYPES:
            _convert_around_sums(module, metrics, dtype)
        elif is_quantized_model or isinstance(module, _library_bases()):
            nn.Module.to(module, dtype)  # a library's own `to` warns of what is seen to here, or refuses
        else:
            module.to(dtype)
    convert_tensors(module, exceptions)


def _is_uncastable(tensor: Tensor) -> bool:
    """`Module.to(dtype)` would drop the imaginary part of complex tensors, and unpack or corrupt quantized ones."""
    return tensor.is_complex() or is_quantized(tensor)


def _metrics(module: nn.Module) -> list[nn.Module]:
    library = sys.modules.get("torchmetrics.metric")
    return [inner for inner in module.modules() if library is not None and isinstance(inner, library.Metric)]


def _convert_around_sums(module: nn.Module, metrics: list[Any], dtype: torch.dtype) -> None:
    """A bf16 sum stops counting at 256. torchmetrics shields its sums from `half` and `bfloat16`, but not from `to`."""
    for metric in metrics:
        if metric.dtype in HALF_DTYPES:  # it was built under `init_module`
            metric.set_dtype(torch.float32)
    (nn.Module.half if dtype == torch.float16 else nn.Module.bfloat16)(module)


@contextmanager
def _tensors_hidden(module: nn.Module, is_hidden: Callable[[Tensor], bool]) -> Iterator[None]:
    hidden = [
        (slots, name, tensor)
        for owner in module.modules()
        for slots in (parameter_slots(owner), buffer_slots(owner))
        for name, tensor in slots.items()
        if tensor is not None and is_hidden(tensor)
    ]
    for slots, name, _ in hidden:
        slots[name] = None
    try:
        yield
    finally:
        for slots, name, tensor in hidden:
            slots[name] = tensor
