"""Attributes that Lightning's classes have and ours lack. Reading one says what to use.

They are descriptors, because a `__getattr__` would hide any `AttributeError` that is raised inside a property.
"""

from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

C = TypeVar("C", bound=type)


class Lacking:
    """An attribute that is not there. A subclass or an instance may still define its own."""

    def __init__(self, name: str, hint: str) -> None:
        self._name, self._hint = name, hint

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no {self._name!r}. {self._hint}")


def with_hints(hints: Mapping[str, str]) -> Callable[[C], C]:
    """Decorate a class, with a hint for each attribute that it lacks."""

    def decorate(kind: C) -> C:
        for name, hint in hints.items():
            setattr(kind, name, Lacking(name, hint))
        return kind

    return decorate
