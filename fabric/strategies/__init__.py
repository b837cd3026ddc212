"""How a model is divided among ranks."""

from functools import partial
from typing import TYPE_CHECKING

from fabric._lightning import find_name
from fabric._parallel.mesh import Axis
from fabric.strategies._horovod import HorovodStrategy
from fabric.strategies._mesh import MeshStrategy
from fabric.strategies._names import strategy_named as strategy_named
from fabric.strategies._slowmo import SlowMoStrategy
from fabric.strategies._zero import ZeROStrategy
from fabric.strategies.ddp import DDPStrategy
from fabric.strategies.deepspeed import in_place_of_deepspeed as in_place_of_deepspeed
from fabric.strategies.fsdp import FSDPStrategy
from fabric.strategies.model_parallel import ModelParallelStrategy
from fabric.strategies.single_device import SingleDeviceStrategy
from fabric.strategies.strategy import Strategy
from fabric.strategies.xla import COPY_FABRICS as COPY_FABRICS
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

if TYPE_CHECKING:  # Lightning's names, which are imported on first use
    from fabric._lightning.strategies import STRATEGY_REGISTRY as STRATEGY_REGISTRY
    from fabric._lightning.strategies import DeepSpeedStrategy as DeepSpeedStrategy
    from fabric._lightning.strategies import ParallelStrategy as ParallelStrategy
    from fabric._lightning.strategies import SingleDeviceXLAStrategy as SingleDeviceXLAStrategy
else:
    __getattr__ = partial(find_name, __name__)
