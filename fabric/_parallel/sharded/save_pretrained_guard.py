"""Guarding the `save_pretrained` method of a sharded model, which scripts are used to calling on rank 0 alone.

Given unsharded weights, that needs no other rank, and is left alone. Without them the method reads the model's shards,
and a library may start an all-gather that fabric cannot see, and that no other rank will join. So such a call first
checks that every rank is making it. The guard is on the module itself, since a script may still hold the original.
"""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.tensors.shards import is_sharded
from fabric.errors import FabricError, UsageError

METHOD = "save_pretrained"


def guard_own_exports(module: nn.Module, comm: Communicator) -> None:
    """Guard the method of the module, and of each submodule that has one."""
    for inner in module.modules():
        method = getattr(type(inner), METHOD, None)
        if inspect.isfunction(method) and METHOD not in vars(inner):
            vars(inner)[METHOD] = types.MethodType(_guarded(method, comm), inner)


def _guarded(method: Callable[..., Any], comm: Communicator) -> Callable[..., Any]:
    def save_pretrained(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_given_weights = any(map(_is_unsharded_state_dict, (*args, *kwargs.values())))
        if is_given_weights or not any(map(is_sharded, module.state_dict().values())):
            return method(module, *args, **kwargs)
        with comm.long_call(f"model.{METHOD}"):
            try:
                return comm.run_or_raise_all(lambda: method(module, *args, **kwargs))
            except FabricError:
                raise
            except RuntimeError as error:
                raise UsageError(
                    f"The model's own {METHOD}() has failed, and its weights are sharded. Call "
                    f"fabric.{METHOD}(folder, model) on every rank, or give it fabric.full_state_dict(model). "
                    f"Its error was: {error}"
                ) from error

    # diffusers reads the signature. `functools.wraps` would make `unwrap.py` take the method for one of the user's.
    save_pretrained.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return save_pretrained


def _is_unsharded_state_dict(value: Any) -> bool:
    """An empty dict counts: that is what `full_state_dict` gives the other ranks."""
    if not isinstance(value, Mapping):
        return False
    tensors = [entry for entry in value.values() if isinstance(entry, Tensor)]
    return not value or (bool(tensors) and not any(map(is_sharded, tensors)))
