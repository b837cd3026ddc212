"""The two kinds of plugin: a precision, and the description of a cluster."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use
from fabric.plugins import io, precision

if TYPE_CHECKING:
    from fabric.plugins.collectives.torch_collective import TorchCollective as TorchCollective
    from fabric.plugins.environments.cluster_environment import ClusterEnvironment
    from fabric.plugins.precision.amp import MixedPrecision as MixedPrecision
    from fabric.plugins.precision.bitsandbytes import BitsandbytesPrecision
    from fabric.plugins.precision.deepspeed import DeepSpeedPrecision as DeepSpeedPrecision
    from fabric.plugins.precision.double import DoublePrecision as DoublePrecision
    from fabric.plugins.precision.fsdp import FSDPPrecision as FSDPPrecision
    from fabric.plugins.precision.half import HalfPrecision as HalfPrecision
    from fabric.plugins.precision.precision import Precision
    from fabric.plugins.precision.transformer_engine import TransformerEnginePrecision as TransformerEnginePrecision
    from fabric.plugins.precision.xla import XLAPrecision as XLAPrecision

__all__ = ["BitsandbytesPrecision", "ClusterEnvironment", "Precision"]

import_on_first_use(
    __name__,
    {
        "BitsandbytesPrecision": ".precision.bitsandbytes",
        "ClusterEnvironment": ".environments.cluster_environment",
        "DeepSpeedPrecision": ".precision.deepspeed",
        "DoublePrecision": ".precision.double",
        "FSDPPrecision": ".precision.fsdp",
        "HalfPrecision": ".precision.half",
        "MixedPrecision": ".precision.amp",
        "Precision": ".precision.precision",
        "TorchCollective": ".collectives.torch_collective",
        "TransformerEnginePrecision": ".precision.transformer_engine",
        "XLAPrecision": ".precision.xla",
    },
    lacking=io.LACKING | precision.LACKING,
)
