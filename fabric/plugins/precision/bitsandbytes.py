"""temporary"""

from fabric._core.optional import installed_version
from fabric._quantization.precision import BitsandbytesPrecision

__all__ = ["_BITSANDBYTES_AVAILABLE", "BitsandbytesPrecision"]

_BITSANDBYTES_AVAILABLE = installed_version("bitsandbytes") is not None
