"""Setting up a model that contains, or shares parameters with, one that was set up before."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fabric._core.tensors.shards import is_sharded
from fabric._core.tensors.torch_private import child_slots, parameter_slots
from fabric._parallel.grad_sync import GradSync
from fabric.errors import ConfigError


@contextmanager
def hidden_from_setup(module: nn.Module, earlier: Collection[GradSync]) -> Iterator[bool]:
    """Take out of the module whatever belongs to a model that is set up already, and yield whether there was any.

    Those parts are converted, sharded and reduced once, by the model that had them first.
    """
    owned = {parameter for grad_sync in earlier for parameter in grad_sync.parameters}
    roots = {grad_sync.module for grad_sync in earlier}
    hidden: list[tuple[dict[str, Any], str, Any]] = []

    def hide(slots: dict[str, Any], name: str, stand_in: Any) -> None:
        hidden.append((slots, name, slots[name]))
        slots[name] = stand_in

    def visit(owner: nn.Module, prefix: str) -> None:
        for name, parameter in parameter_slots(owner).items():
            if parameter is not None and parameter in owned:
                _refuse_shared_shard(prefix + name, parameter)
                hide(parameter_slots(owner), name, None)
        for name, child in child_slots(owner).items():
            if child is None:
                continue
            if next(child.modules()) in roots:  # a set-up model lists its original first
                hide(child_slots(owner), name, nn.Identity())
            else:
                visit(child, f"{prefix}{name}.")

    try:
        visit(module, "")
        yield bool(hidden)
    finally:
        for slots, name, value in hidden:
            slots[name] = value


def _refuse_shared_shard(name: str, parameter: Tensor) -> None:
    if is_sharded(parameter):
        raise ConfigError(
            f"{name!r} is also part of another model, which has sharded it and alone can gather it. Set the shared "
            "module up by itself first, with fabric.setup_module(), and build both models from what that returns."
        )
