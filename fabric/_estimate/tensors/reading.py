"""The methods that read a tensor's memory directly, and so would not see its stand-in."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fabric._core.tensors.torch_private import no_dispatch_modes
from fabric._estimate import torch_private
from fabric._estimate.patching import around
from fabric._estimate.tensors import made_up
from fabric._estimate.tensors.arguments import is_plain
from fabric._estimate.tensors.storages import contents_of, stand_in_of


def show_stand_ins(on_read: Callable[[], None]) -> None:
    """`on_read` is called whenever made-up values leave torch as a list or an array."""

    def read(method: Any, tensor: Tensor, **options: Any) -> Any:
        if not is_plain(type(tensor)) or tensor.is_meta:
            return method(tensor, **options)
        with no_dispatch_modes():
            if stand_in_of(tensor) is None:
                return method(tensor, **options)
            on_read()
            return method(made_up.filled(tensor).contiguous(), **options)

    around(Tensor, "tolist", read)
    around(Tensor, "numpy", read)
    around(Tensor, "__repr__", _show)
    # It draws again until all values lie within its bounds, which a stand-in may never do.
    torch_private.replace_trunc_normal(lambda tensor, *args, **kwargs: tensor)


def _show(show: Any, tensor: Tensor, **options: Any) -> str:
    """torch prints a tensor with all modes off."""
    if not is_plain(type(tensor)) or contents_of(tensor) is None:
        return show(tensor, **options)
    return f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype})"
