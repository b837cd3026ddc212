"""Reading the arguments that a hook of a module is given."""

import inspect
from typing import Any

from torch import nn


def arguments_by_name(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of the module, with names for the positional ones."""
    if not args:
        return kwargs
    _, *names = inspect.signature(type(module).forward).parameters
    return dict(zip(names, args, strict=False)) | kwargs
