"""The two kinds of plugin: a precision, and the description of a cluster."""

from functools import partial
from typing import TYPE_CHECKING

from fabric._core.precision import Precision
from fabric._launch.environment import ClusterEnvironment
from fabric._lightning import find_name
from fabric._quantization.precision import BitsandbytesPrecision

__all__ = ["BitsandbytesPrecision", "ClusterEnvironment", "Precision"]

if TYPE_CHECKING:  # Lightning's names, which are imported on first use
    from fabric._lightning.precisions import DeepSpeedPrecision as DeepSpeedPrecision
    from fabric._lightning.precisions import DoublePrecision as DoublePrecision
    from fabric._lightning.precisions import FSDPPrecision as FSDPPrecision
    from fabric._lightning.precisions import HalfPrecision as HalfPrecision
    from fabric._lightning.precisions import MixedPrecision as MixedPrecision
    from fabric._lightning.precisions import TransformerEnginePrecision as TransformerEnginePrecision
    from fabric._lightning.precisions import XLAPrecision as XLAPrecision
    from fabric.plugins.collectives.torch_collective import TorchCollective as TorchCollective
else:
    __getattr__ = partial(find_name, __name__)
