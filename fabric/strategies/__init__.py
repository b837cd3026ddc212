"""How a model is divided among ranks."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric._parallel.mesh import Axis
    from fabric.strategies._horovod import HorovodStrategy
    from fabric.strategies._mesh import MeshStrategy
    from fabric.strategies._names import strategy_named as strategy_named
    from fabric.strategies._slowmo import SlowMoStrategy
    from fabric.strategies._zero import ZeROStrategy
    from fabric.strategies.ddp import DDPStrategy
    from fabric.strategies.deepspeed import DeepSpeedStrategy as DeepSpeedStrategy
    from fabric.strategies.fsdp import FSDPStrategy
    from fabric.strategies.model_parallel import ModelParallelStrategy
    from fabric.strategies.parallel import ParallelStrategy as ParallelStrategy
    from fabric.strategies.registry import STRATEGY_REGISTRY as STRATEGY_REGISTRY
    from fabric.strategies.single_device import SingleDeviceStrategy
    from fabric.strategies.single_xla import SingleDeviceXLAStrategy as SingleDeviceXLAStrategy
    from fabric.strategies.strategy import Strategy
    from fabric.strategies.xla import XLAStrategy
    from fabric.strategies.xla_fsdp import XLAFSDPStrategy

__all__ = [
    "Axis",
    "DDPStrategy",
    "FSDPStrategy",
    "HorovodStrategy",
    "MeshStrategy",
    "ModelParallelStrategy",
    "SingleDeviceStrategy",
    "SlowMoStrategy",
    "Strategy",
    "XLAFSDPStrategy",
    "XLAStrategy",
    "ZeROStrategy",
]

import_on_first_use(
    __name__,
    {
        "Axis": "fabric._parallel.mesh",
        "DDPStrategy": ".ddp",
        "DeepSpeedStrategy": ".deepspeed",
        "FSDPStrategy": ".fsdp",
        "HorovodStrategy": "._horovod",
        "MeshStrategy": "._mesh",
        "ModelParallelStrategy": ".model_parallel",
        "ParallelStrategy": ".parallel",
        "STRATEGY_REGISTRY": ".registry",
        "SingleDeviceStrategy": ".single_device",
        "SingleDeviceXLAStrategy": ".single_xla",
        "SlowMoStrategy": "._slowmo",
        "Strategy": ".strategy",
        "XLAFSDPStrategy": ".xla_fsdp",
        "XLAStrategy": ".xla",
        "ZeROStrategy": "._zero",
        "strategy_named": "._names",
    },
    lacking={
        "DataParallelStrategy": "Use DDPStrategy, which runs one process for each device.",
        "SingleTPUStrategy": "Use Fabric(accelerator='tpu', devices=1).",
    },
)
