"""Turning what a script logs into dicts of Python's own values."""

import dataclasses
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from fabric._core.tensors import tree
from fabric.errors import ConfigError


def flatten(values: Any) -> dict[str, Any]:
    """Nested values under names such as `optimizer/lr`, with tensors and arrays as Python's numbers and lists."""
    return {name: _as_python(value) for name, value in _leaves(values).items()}


def flatten_metrics(metrics: Any, keep: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """As `flatten`, but a tensor with one element is a number whatever its shape, as in `Fabric.log`.

    A value for which `keep` is true is neither taken apart nor converted.
    """
    if _is_flat(metrics):
        return dict(metrics)

    def convert(value: Any) -> Any:
        if keep(value):
            return value
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else _as_python(value)

    return {name: convert(value) for name, value in _leaves(metrics, keep).items()}


def nested(values: Any) -> dict[str, Any]:
    """Dicts within dicts, as they were given, but of values that JSON can hold. Any other becomes text."""

    def convert(value: Any) -> Any:
        value = _as_python(value)
        if _items(value) is not None:
            return nested(value)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [convert(inner) for inner in value]
        return value if value is None or isinstance(value, int | float | str) else str(value)

    return {str(key): convert(value) for key, value in _checked_items(values).items()}


def scalars(metrics: Mapping[str, Any]) -> dict[str, int | float | str]:
    """Flat metrics, for a format that holds only numbers and text. Any other value is an error."""
    found = {}
    for name, value in metrics.items():
        while isinstance(value, list) and len(value) == 1:  # from an array with one element
            value = value[0]
        if isinstance(value, int | float | str):
            found[name] = value
        elif value != {}:
            raise ConfigError(f"{name}={value!r} is neither a number nor text. Give it to logger.experiment.")
    return found


def _is_flat(values: Any) -> bool:
    """Whether this is the usual case: a dict that has only Python's own numbers and text, under names."""
    if type(values) is not dict:
        return False
    return set(map(type, values)) <= {str} and tree.SCALAR_TYPES.issuperset(map(type, values.values()))


def _leaves(values: Any, keep: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    found = {}
    for key, value in _checked_items(values).items():
        if _items(value) and not keep(value):
            found.update({f"{key}/{inner}": leaf for inner, leaf in _leaves(value, keep).items()})
        else:
            found[str(key)] = value
    return found


def _checked_items(values: Any) -> Mapping[Any, Any]:
    items = {} if values is None else _items(values)
    if items is None:
        raise ConfigError(f"A logger takes a dict, a Namespace or a dataclass, but got {values!r}. Name each value.")
    return items


def _items(node: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if isinstance(node, Namespace):
        return vars(node)
    return node if isinstance(node, Mapping) else None


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(type(value), "tolist") else value
