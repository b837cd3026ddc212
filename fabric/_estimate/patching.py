"""Replacing a function for the rest of the dry run's process."""

import functools
from collections.abc import Callable
from typing import Any


def replace(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that must exist, so that a renamed function is an error and not a wrong estimate."""
    getattr(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, *args, **kwargs)` called in place of a function or a method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands for a function whose effect is not wanted."""
