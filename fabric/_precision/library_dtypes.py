"""The dtypes that `from_pretrained(dtype=...)` gives a model of transformers or diffusers.

Both libraries run the constructor with that dtype as torch's default. So what it makes in fp32 on purpose, such as
rotary frequencies, stays so, while a table of positions follows the weights. Nothing in a finished fp32 model tells the
two apart, so the constructor is run once more, on the meta device. Then come the names that the model lists for fp32.
"""

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.process.log import logger
from fabric._core.tensors import torch_private
from fabric._core.tensors.quantized import is_quantized

_ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")


def other_dtypes(
    models: list[nn.Module], dtype: torch.dtype, as_default: Callable[[], AbstractContextManager[Any]]
) -> dict[Tensor, torch.dtype]:
    """The tensors of these models that their library would not give `dtype`, each with the one that it would.

    `models` has each model before those that it contains. In `as_default()`, `dtype` is torch's default.
    """
    # Unless the constructor shows otherwise, a buffer that no checkpoint holds has its dtype on purpose.
    found = {buffer: buffer.dtype for model in models for buffer in _unsaved_buffers(model) if buffer.itemsize > 2}
    rebuilt: set[nn.Module] = set()
    for model in models:
        tensors = _float_tensors(model)
        if not _is_transformers(model):  # diffusers casts all that it loads, whatever the constructor has made
            unsaved = _unsaved_buffers(model)
            tensors = {name: tensor for name, tensor in tensors.items() if tensor in unsaved}
        if not tensors or model in rebuilt or (empty := _build_on_meta(model, dtype, as_default)) is None:
            continue
        built, parts = _float_tensors(empty), dict(empty.named_modules())
        found |= {t: built[_own_name(name)].dtype for name, t in tensors.items() if _own_name(name) in built}
        if _is_transformers(model):
            rebuilt.update(part for name, part in model.named_modules() if _own_name(name) in parts)
    for model in models:
        found |= dict.fromkeys(_listed_for_fp32(model, dtype), torch.float32)
    return {tensor: other for tensor, other in found.items() if other != dtype}


def _is_transformers(model: nn.Module) -> bool:
    return any(kind.__module__ == "transformers.modeling_utils" for kind in type(model).__mro__)


def _own_name(name: str) -> str:
    """The name that a tensor or a layer had before peft or torch wrapped any layer."""
    return _ADDED_BY_PEFT.sub("", torch_private.without_wrapper_names(name))


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if tensor.is_floating_point() and not is_quantized(tensor)}


def _unsaved_buffers(model: nn.Module) -> set[Tensor]:
    return {
        buffer
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.is_floating_point() and name not in torch_private.persistent_buffer_names(owner)
    }


def _build_on_meta(
    model: Any, dtype: torch.dtype, as_default: Callable[[], AbstractContextManager[Any]]
) -> nn.Module | None:
    """A model of the same class and configuration that has no values, or None if those are not enough to build one."""
    try:
        with as_default(), torch.random.fork_rng(devices=[]), torch.device("meta"):
            if torch.get_default_dtype() != dtype:  # the ranks are threads, which must leave the default alone
                return None
            if not _is_transformers(model):
                return type(model).from_config(dict(model.config))
            config = copy.deepcopy(model.config)
            _set_dtype(config, dtype)
            return type(model)(config)
    except Exception as error:
        logger.info(
            f"{type(model).__name__} cannot be built from its config alone ({error!r}), so it is converted to {dtype} "
            "except for its non-persistent buffers and the modules that it lists for fp32."
        )
        return None


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """A model that has several parts builds each in the dtype of that part's configuration."""
    config.dtype = dtype
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


def _listed_for_fp32(model: nn.Module, dtype: torch.dtype) -> list[Tensor]:
    """The saved tensors that the model's class names, matched as its library matches them."""
    listed, unsaved = list(getattr(model, "_keep_in_fp32_modules", None) or ()), _unsaved_buffers(model)
    saved = [(_own_name(name), tensor) for name, tensor in _float_tensors(model).items() if tensor not in unsaved]
    if not _is_transformers(model):
        return [tensor for name, tensor in saved if any(part in listed for part in name.split("."))]
    strict = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    patterns = {torch.float16: listed + strict, torch.bfloat16: strict}.get(dtype, [])
    return [tensor for name, tensor in saved if any(re.search(p.replace("*", ".*"), name) for p in patterns)]
