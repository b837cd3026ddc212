"""Choosing a strategy by name."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from fabric import strategies as s
from fabric._launch.cluster import Cluster
from fabric._launch.script import is_interactive
from fabric.accelerators import Accelerator

_BY_NAME: dict[str, Callable[[], s.Strategy]] = {
    "ddp": s.DDPStrategy,
    "ddp_find_unused_parameters_true": partial(s.DDPStrategy, find_unused_parameters=True),
    "ddp_spawn": partial(s.DDPStrategy, start_method="spawn"),
    "ddp_fork": partial(s.DDPStrategy, start_method="fork"),
    "ddp_notebook": partial(s.DDPStrategy, start_method="fork"),
    "ddp_sharded": s.ZeROStrategy,
    "ddp_sharded_spawn": partial(s.ZeROStrategy, start_method="spawn"),
    "fsdp": s.FSDPStrategy,
    "slowmo": s.SlowMoStrategy,
    "horovod": s.HorovodStrategy,
    "xla": s.XLAStrategy,
    "xla_fsdp": s.XLAFSDPStrategy,
}


def strategy_named(name: str | None, accelerator: Accelerator, world_size: int, launched: Cluster | None) -> s.Strategy:
    """The strategy of that name or, for None, the plain one for this many ranks."""
    if name is None and world_size == 1:
        return s.SingleDeviceStrategy()
    if name is None and accelerator.name == "xla":
        return s.XLAStrategy()
    if name is None and launched and launched.launcher == "horovodrun" and find_spec("horovod"):
        return s.HorovodStrategy()
    return _BY_NAME[name or ("ddp_notebook" if is_interactive() and not launched else "ddp")]()
