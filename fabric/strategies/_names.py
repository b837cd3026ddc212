"""Choosing a strategy by name. Only the chosen one is imported."""

import importlib
from typing import Any

from fabric._core.config.optional import is_installed
from fabric._launch.detect.cluster import Cluster
from fabric._launch.start.from_script import is_interactive
from fabric.accelerators import Accelerator
from fabric.strategies.strategy import Strategy

_DDP, _ZERO, _FSDP = "ddp.DDPStrategy", "_zero.ZeROStrategy", "fsdp.FSDPStrategy"
_DEEPSPEED = "deepspeed.in_place_of_deepspeed"
_BY_NAME: dict[str, tuple[str, dict[str, Any]]] = {
    "ddp": (_DDP, {}),
    "ddp_find_unused_parameters_true": (_DDP, {"find_unused_parameters": True}),
    "ddp_spawn": (_DDP, {"start_method": "spawn"}),
    "ddp_fork": (_DDP, {"start_method": "fork"}),
    "ddp_notebook": (_DDP, {"start_method": "fork"}),
    "ddp_sharded": (_ZERO, {}),
    "ddp_sharded_spawn": (_ZERO, {"start_method": "spawn"}),
    "fsdp": (_FSDP, {}),
    "fsdp_cpu_offload": (_FSDP, {"cpu_offload": True}),
    "slowmo": ("_slowmo.SlowMoStrategy", {}),
    "horovod": ("_horovod.HorovodStrategy", {}),
    "xla": ("xla.XLAStrategy", {}),
    "xla_fsdp": ("xla_fsdp.XLAFSDPStrategy", {}),
    "deepspeed": (_DEEPSPEED, {"stage": 2}),
    **{f"deepspeed_stage_{stage}": (_DEEPSPEED, {"stage": stage}) for stage in (1, 2, 3)},
    **{f"deepspeed_stage_{stage}_offload": (_DEEPSPEED, {"stage": stage, "offload": True}) for stage in (1, 2, 3)},
}
"""For each name, the constructor's place in this package, and its arguments."""


def strategy_named(name: str | None, accelerator: Accelerator, world_size: int, launched: Cluster | None) -> Strategy:
    """The strategy of that name or of those mesh sizes or, for None, the usual one for this job."""
    if name is None and world_size == 1:
        return _construct("single_device.SingleDeviceStrategy", {})
    name = name or _usual_name(accelerator, launched)
    if name in _BY_NAME:
        return _construct(*_BY_NAME[name])
    from fabric._core.config.mesh_sizes import parse_sizes

    return _construct("_mesh.MeshStrategy", parse_sizes(name))


def _usual_name(accelerator: Accelerator, launched: Cluster | None) -> str:
    if accelerator.name == "xla":
        return "xla"
    if launched and launched.launcher == "horovodrun" and is_installed("horovod"):
        return "horovod"
    return "ddp_notebook" if is_interactive() and not launched else "ddp"


def _construct(place: str, arguments: dict[str, Any]) -> Strategy:
    module, _, name = place.partition(".")
    return getattr(importlib.import_module(f"fabric.strategies.{module}"), name)(**arguments)
