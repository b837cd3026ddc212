"""Turning a layer into a library's subclass of it."""

from torch import nn


def change_class(layer: nn.Module, example: nn.Module) -> None:
    """Give `layer` the class of `example`, and the attributes of it that `layer` lacks.

    It stays the same object, with its parameters, hooks and mode, so whatever refers to it goes on doing so.
    """
    for name, value in vars(example).items():
        vars(layer).setdefault(name, value)
    layer.__class__ = type(example)
