"""Calling the methods of a Fabric's callbacks by name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fabric.errors import ConfigError


def call_hook(callback: Any, hook_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call the callback's method of that name, if it has one, with the keywords that it accepts."""
    method = getattr(callback, hook_name, None)
    if method is None:
        return
    if not callable(method):
        raise ConfigError(f"{type(callback).__name__}.{hook_name} is {method!r}, which cannot be called.")
    taken = _keywords_of_method(method.__func__) if inspect.ismethod(method) else _keywords_of(method)
    method(*args, **{name: value for name, value in kwargs.items() if taken is None or name in taken})


def _keywords_of(function: Callable[..., Any]) -> set[str] | None:
    """The names of a function's arguments, or None if it takes any."""
    taken = inspect.signature(function).parameters
    return None if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()) else set(taken)


# A signature takes longer to read than most hooks take to run.
_keywords_of_method = functools.lru_cache(256)(_keywords_of)
