"""Which dtype a model's parameters have, and which one it computes in."""

from typing import TYPE_CHECKING

from fabric._core.config.lazy_names import import_on_first_use

if TYPE_CHECKING:
    from fabric.plugins.precision.amp import MixedPrecision
    from fabric.plugins.precision.bitsandbytes import BitsandbytesPrecision
    from fabric.plugins.precision.deepspeed import DeepSpeedPrecision
    from fabric.plugins.precision.double import DoublePrecision
    from fabric.plugins.precision.fsdp import FSDPPrecision
    from fabric.plugins.precision.half import HalfPrecision
    from fabric.plugins.precision.precision import Precision
    from fabric.plugins.precision.transformer_engine import TransformerEnginePrecision
    from fabric.plugins.precision.xla import XLAPrecision

__all__ = [
    "BitsandbytesPrecision",
    "DeepSpeedPrecision",
    "DoublePrecision",
    "FSDPPrecision",
    "HalfPrecision",
    "MixedPrecision",
    "Precision",
    "TransformerEnginePrecision",
    "XLAPrecision",
]

LACKING = dict.fromkeys(("TPUBf16Precision", "TPUPrecision", "XLABf16Precision"), "Use Fabric(precision='bf16-true').")

import_on_first_use(
    __name__,
    {
        "BitsandbytesPrecision": ".bitsandbytes",
        "DeepSpeedPrecision": ".deepspeed",
        "DoublePrecision": ".double",
        "FSDPPrecision": ".fsdp",
        "HalfPrecision": ".half",
        "MixedPrecision": ".amp",
        "Precision": ".precision",
        "TransformerEnginePrecision": ".transformer_engine",
        "XLAPrecision": ".xla",
    },
    lacking=LACKING,
)
