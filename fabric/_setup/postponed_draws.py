"""Drawing the random initial values of a shard only once something uses it, since a load often comes first.

Drawing takes several times as long as loading, and a model that is set up and then loaded or resumed needs none of it.
So set-up gives such a shard only its memory. Its parameter is a subclass of DTensor, which draws the values when its
shard is first asked for, and is a DTensor again from then on. Every operation on a DTensor asks for that, and so does
FSDP before its first forward. A fill has its own seed, so the values do not depend on when they are drawn.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from fabric._core.tensors import shards, torch_private
from fabric._setup.replay import DirectRead

_DRAW = "_fabric_draw"
_is_suspended = ContextVar("fabric's draws are suspended", default=False)


def eligible(module: nn.Module) -> set[Tensor]:
    """FSDP's parameters. The compiler could meet any other one while it traces, when its class must not change."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return set()
    units = [inner for inner in module.modules() if isinstance(inner, fsdp.FSDPModule)]
    return {parameter for unit in units for parameter in unit.parameters() if shards.is_sharded(parameter)}


def postpone(parameter: Tensor, read: DirectRead) -> None:
    """Have `read` fill the parameter's shard before its first use."""
    shard, index = shards.to_local(parameter).data, shards.slices(shards.shard_bounds(parameter))
    vars(parameter)[_DRAW] = functools.partial(read.into, shard, index)
    parameter.__class__ = _undrawn_class(type(parameter))


@functools.cache
def _undrawn_class(dtensor: type) -> type:
    return torch_private.dtensor_subclass_that_announces_use(dtensor, _draw)


def _draw(parameter: Tensor) -> None:
    if _is_suspended.get():
        return
    if draw := vars(parameter).get(_DRAW):
        with torch_private.no_dispatch_modes(), torch.no_grad():
            draw()
    _forget(parameter)


def _forget(parameter: Tensor) -> None:
    vars(parameter).pop(_DRAW, None)
    parameter.__class__ = type(parameter).__bases__[0]


def cancel(tensors: Iterable[Tensor]) -> None:
    """Draw nothing for these tensors, which are about to be overwritten in full."""
    for tensor in tensors:
        if _DRAW in vars(tensor):
            _forget(tensor)


@contextmanager
def suspended() -> Iterator[None]:
    """A block that draws nothing, for code that looks at the shapes and places of shards and not at their values."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)
