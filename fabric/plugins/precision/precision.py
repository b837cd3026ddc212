"""temporary"""

from fabric._core.config import PrecisionName
from fabric._core.precision import Precision

__all__ = ["_PRECISION_INPUT", "Precision"]

_PRECISION_INPUT = PrecisionName
