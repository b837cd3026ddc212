"""Adding handlers to DTensor's table of operators, for what a loop does to shards outside any call of fabric's.

DTensor has only one such table for the process. A handler is in it for as long as a model that needs it is alive.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fabric._core.tensors import torch_private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_models: defaultdict[Handler, weakref.WeakSet[nn.Module]] = defaultdict(weakref.WeakSet)


def add(handler: Handler, operators: Iterable[Any], model: nn.Module) -> None:
    """Have DTensor use the handler for these operators, until the last model that it was added for is freed."""
    for operator in operators:
        torch_private.dtensor_handlers().setdefault(operator, handler)
    _models[handler].add(model)
    weakref.finalize(model, _remove_if_unused, handler)


def models_of(handler: Handler) -> list[nn.Module]:
    """The live models that the handler was added for."""
    return list(_models[handler])


def call_unhandled(handler: Handler, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """From inside a handler: do what DTensor would have done without it."""
    handlers = torch_private.dtensor_handlers()
    handlers.pop(operator, None)
    try:
        return operator(*args, **kwargs)
    finally:
        if models_of(handler):
            handlers[operator] = handler


def _remove_if_unused(handler: Handler) -> None:
    handlers = torch_private.dtensor_handlers()
    for operator in [operator for operator, found in handlers.items() if found is handler]:
        if not models_of(handler):
            del handlers[operator]
