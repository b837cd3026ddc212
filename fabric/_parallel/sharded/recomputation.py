"""Activation checkpointing of a transformers model, whose blocks append to a key-value cache by default.

A block that is recomputed would append to it again. So a training forward makes no cache unless it is asked for one, as
under transformers' own checkpointing. Where there is one, a block is recomputed with a copy of the cache as it was.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.config.optional import is_instance, is_transformers_model
from fabric._core.tensors import torch_private
from fabric._parallel.arguments import arguments_by_name
from fabric.errors import UsageError


def checkpoint_blocks(model: nn.Module, blocks: list[nn.Module], checkpoint: Callable[..., Any]) -> None:
    """Run the blocks through `checkpoint`. No wrapper module is added, so parameters keep their names."""
    may_get_cache: set[nn.Module] = set()
    for module in filter(is_transformers_model, model.modules()):
        if inside := set(module.modules()).intersection(blocks):
            may_get_cache |= inside
            if "use_cache" in inspect.signature(type(module).forward).parameters:
                module.register_forward_pre_hook(_without_default_cache, with_kwargs=True)
    for block in blocks:
        if block in may_get_cache:
            block.forward = partial(_checkpoint_with_cache, block.forward, checkpoint)
        else:
            block.forward = partial(checkpoint, block.forward)


def _without_default_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """The cache would hold the keys and values of every block, which checkpointing is meant to free."""
    if not (model.training and torch.is_grad_enabled()):
        return None
    given = arguments_by_name(model, args, kwargs)
    if given.get("use_cache") is not None or any(map(_is_cache, given.values())):
        return None
    if given.get("position_ids") is not None and given.get("attention_mask") is None:
        return None  # without a cache, the model would look for packed documents, and might compute something else
    if "use_cache" in given and "use_cache" not in kwargs:  # it is among the positional arguments
        return (), given | {"use_cache": False}
    return args, kwargs | {"use_cache": False}


def _is_cache(value: Any) -> bool:
    return is_instance(value, "transformers.cache_utils", "Cache")


def _checkpoint_with_cache(
    forward: Callable[..., Any], checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    cache = next(filter(_is_cache, (*args, *kwargs.values())), None)
    if cache is None:
        return checkpoint(forward, *args, **kwargs)
    return _checkpoint_from_copy(forward, checkpoint, cache, args, kwargs)


@torch.compiler.disable
def _checkpoint_from_copy(
    forward: Callable[..., Any], checkpoint: Callable[..., Any], cache: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    versions: list[tuple[Tensor, int]] = []
    earlier, unused = _copy_of(cache, versions), [cache]

    def run(*args: Any, **kwargs: Any) -> Any:
        if unused:
            own = unused.pop()
        elif any(torch_private.version(tensor) != version for tensor, version in versions):
            raise UsageError(
                f"This {type(earlier).__name__} is changed in place, so a block that uses it cannot be recomputed. "
                "Train with use_cache=False, or without activation_checkpointing_policy."
            )
        else:
            own = _copy_of(earlier, [])
        args, kwargs = _replaced(args, kwargs, earlier, own)
        return forward(*args, **kwargs)

    args, kwargs = _replaced(args, kwargs, cache, earlier)
    return checkpoint(run, *args, **kwargs)


def _replaced(args: Any, kwargs: dict[str, Any], old: Any, new: Any) -> tuple[Any, dict[str, Any]]:
    args = tuple(new if value is old else value for value in args)
    return args, {name: new if value is old else value for name, value in kwargs.items()}


def _copy_of(value: Any, versions: list[tuple[Tensor, int]]) -> Any:
    """A copy of a cache, or of something in one, that has the same tensors. Their versions are added to `versions`."""
    if isinstance(value, Tensor) and value.dim() == 0:  # a counter, which grows in place
        return value.clone()
    if isinstance(value, Tensor):
        versions.append((value, torch_private.version(value)))
    elif type(value) in (list, tuple):
        return type(value)(_copy_of(item, versions) for item in value)
    elif type(value) is dict:
        return {key: _copy_of(item, versions) for key, item in value.items()}
    elif any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__):
        value = copy.copy(value)
        vars(value).update(_copy_of(vars(value), versions))
    return value
