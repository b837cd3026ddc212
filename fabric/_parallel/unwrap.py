"""Running or pickling a parallelized module as the plain module that it was before set-up.

FSDP, tensor parallelism and activation checkpointing change a module in place: they swap its class, add hooks, and wrap
its methods. These additions hold process groups and closures, which cannot be pickled and mean nothing outside the job.
They are told from the user's own hooks and attributes by the Python module in which their code is defined.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fabric._core.tensors import torch_private
from fabric._quantization.sharded_weight import class_without_properties, set_state_and_rejoin, sharded_weights

_FABRIC_CODE = ("fabric._parallel.", "fabric._setup.", "fabric._step.", "fabric.strategies.")
_HOOK_CODE = (*_FABRIC_CODE, "torch.distributed.")
_WRAPPER_CODE = (*_HOOK_CODE, "torch.utils.checkpoint")
# A user's module may well hold a function such as `dist.all_reduce` or `checkpoint` as an attribute.
_ATTRIBUTE_CODE = (*_FABRIC_CODE, "torch.distributed.fsdp.")


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The class that a module had before FSDP swapped it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return next(base for base in type(module).__mro__ if fsdp is None or not issubclass(base, fsdp.FSDPModule))


@contextmanager
def without_hooks(modules: Iterable[nn.Module], packages: tuple[str, ...]) -> Iterator[None]:
    """A context in which the modules' hooks from these packages do nothing. They keep their order."""
    dicts = [hooks for module in modules for hooks in torch_private.hook_dicts(module).values()]
    found = [(hooks, key, hook) for hooks in dicts for key, hook in hooks.items() if is_defined_in(hook, packages)]
    try:
        for hooks, key, _ in found:
            hooks[key] = _do_nothing
        yield
    finally:
        for hooks, key, hook in found:
            hooks[key] = hook


def _do_nothing(*_: Any) -> None:
    pass


def reduce_as_plain_module(module: nn.Module) -> Any:
    """A value for `Pickler.reducer_override`. It is NotImplemented for a module that set-up has not changed."""
    module_class = plain_class(module)
    if module_class is not type(module):  # a direct call of the original may have left gathered copies in it
        module.reshard()  # type: ignore[operator]

    removed, replaced = set(), _without_added_hooks(module)
    for name, value in vars(module).items():
        is_method = callable(getattr(module_class, name, None))
        if is_method and is_defined_in(value, _WRAPPER_CODE):
            inner = _unwrap(value)
            if inner is None or getattr(inner, "__func__", None) is getattr(module_class, name):
                removed.add(name)
            else:
                replaced[name] = inner  # the user had replaced this method before set-up
        elif torch_private.is_composable_api_attribute(name) or is_defined_in(value, _ATTRIBUTE_CODE):
            removed.add(name)
    quantized = sharded_weights(module).values()
    if module_class is type(module) and not (removed or replaced or quantized):
        return NotImplemented
    state = {name: replaced.get(name, value) for name, value in module.__getstate__().items() if name not in removed}
    if not quantized:
        return _new_module, (module_class,), state
    for weight in quantized:
        weight.forget_gathered()
    return _new_module, (class_without_properties(module_class),), state, None, None, set_state_and_rejoin


def _new_module(module_class: type[nn.Module]) -> nn.Module:
    return module_class.__new__(module_class)


def _without_added_hooks(module: nn.Module) -> dict[str, Any]:
    """Copies of the module's dicts of hooks, and of their flags, with only the user's. Empty if none was added."""
    dicts = torch_private.hook_dicts(module)
    added = {key for hooks in dicts.values() for key, hook in hooks.items() if is_defined_in(hook, _HOOK_CODE)}
    if not added:
        return {}
    return {name: OrderedDict((k, v) for k, v in hooks.items() if k not in added) for name, hooks in dicts.items()}


def _unwrap(method: Any) -> Any:
    """What set-up has wrapped, or None if the wrapper does not say."""
    while is_defined_in(method, _WRAPPER_CODE):
        if isinstance(method, functools.partial):
            method = next((arg for arg in method.args if callable(arg) and not isinstance(arg, nn.Module)), None)
        else:
            method = getattr(method, "__wrapped__", None)
    return method


def is_defined_in(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether this is a function or a method whose code lies in one of these packages."""
    if not callable(function) or isinstance(function, nn.Module):
        return False
    while isinstance(function, functools.partial):
        function = function.func
    if type(getattr(function, "__self__", None)).__module__.startswith(packages):
        return True
    # `functools.wraps` copies `__module__` from the wrapped function, but cannot change the wrapper's globals.
    name = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
    return name.startswith(packages)
