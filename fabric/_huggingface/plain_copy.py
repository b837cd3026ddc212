"""A model as its own library expects to find it, without what set-up and `torch.compile` have done to it.

The libraries look a model up by its class, which FSDP swaps, and its layers by their names, which wrappers change.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fabric._core.tensors import torch_private
from fabric._parallel.unwrap import plain_class
from fabric._step.module import original


def plain_copy(module: nn.Module, tensors: Mapping[str, Any] | None = None, prefix: str = "") -> Any:
    """A shallow copy of a tree of modules, in which `tensors` replace the parameters and buffers of their keys."""
    module, tensors = original(module), tensors or {}
    if isinstance(module, torch.jit.ScriptModule):  # which keeps its parts in C++
        return module
    for name, child in module.named_children():
        if not torch_private.without_wrapper_names(f"{name}."):
            return plain_copy(child, tensors, prefix)

    kind = plain_class(module)
    plain = object.__new__(kind)
    for name, value in vars(module).items():
        if not callable(getattr(kind, name, None)):  # set-up replaces methods by ones that act on the live model
            vars(plain)[name] = value.copy() if isinstance(value, dict) else value
    if kind is not type(module):  # and so do FSDP's hooks
        for hooks in torch_private.hook_dicts(plain).values():
            hooks.clear()
    for slots in (torch_private.parameter_slots(plain), torch_private.buffer_slots(plain)):
        slots.update({name: tensors[prefix + name] for name in slots if prefix + name in tensors})
    children = torch_private.child_slots(plain)
    for name, child in children.items():
        if child is not None:
            children[name] = plain_copy(child, tensors, f"{prefix}{name}.")
    return plain
