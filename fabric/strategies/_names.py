"""Choosing a strategy by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fabric._core.mesh_sizes import parse_sizes
from fabric._core.optional import is_installed
from fabric._launch.cluster import Cluster
from fabric._launch.script import is_interactive
from fabric.accelerators import Accelerator
from fabric.strategies._horovod import HorovodStrategy
from fabric.strategies._mesh import MeshStrategy
from fabric.strategies._slowmo import SlowMoStrategy
from fabric.strategies._zero import ZeROStrategy
from fabric.strategies.ddp import DDPStrategy
from fabric.strategies.deepspeed import in_place_of_deepspeed
from fabric.strategies.fsdp import FSDPStrategy
from fabric.strategies.single_device import SingleDeviceStrategy
from fabric.strategies.strategy import Strategy
from fabric.strategies.xla import XLAStrategy
from fabric.strategies.xla_fsdp import XLAFSDPStrategy

_BY_NAME: dict[str, Callable[[], Strategy]] = {
    "ddp": DDPStrategy,
    "ddp_find_unused_parameters_true": partial(DDPStrategy, find_unused_parameters=True),
    "ddp_spawn": partial(DDPStrategy, start_method="spawn"),
    "ddp_fork": partial(DDPStrategy, start_method="fork"),
    "ddp_notebook": partial(DDPStrategy, start_method="fork"),
    "ddp_sharded": ZeROStrategy,
    "ddp_sharded_spawn": partial(ZeROStrategy, start_method="spawn"),
    "fsdp": FSDPStrategy,
    "slowmo": SlowMoStrategy,
    "horovod": HorovodStrategy,
    "xla": XLAStrategy,
    "xla_fsdp": XLAFSDPStrategy,
    "fsdp_cpu_offload": partial(FSDPStrategy, cpu_offload=True),
    "deepspeed": partial(in_place_of_deepspeed, 2),
    **{f"deepspeed_stage_{stage}": partial(in_place_of_deepspeed, stage) for stage in (1, 2, 3)},
    **{f"deepspeed_stage_{stage}_offload": partial(in_place_of_deepspeed, stage, True) for stage in (1, 2, 3)},
}


def strategy_named(name: str | None, accelerator: Accelerator, world_size: int, launched: Cluster | None) -> Strategy:
    """The strategy of that name or of those mesh sizes or, for None, the usual one for this job."""
    if name in _BY_NAME:
        return _BY_NAME[name]()
    if name is not None:
        sizes: dict[str, Any] = parse_sizes(name)
        return MeshStrategy(**sizes)
    if world_size == 1:
        return SingleDeviceStrategy()
    if accelerator.name == "xla":
        return XLAStrategy()
    if launched and launched.launcher == "horovodrun" and is_installed("horovod"):
        return HorovodStrategy()
    if is_interactive() and not launched:
        return _BY_NAME["ddp_notebook"]()
    return DDPStrategy()
