"""Lightning's class for a precision under FSDP."""

from typing import Any

from fabric._core.config.settings import PrecisionName
from fabric.plugins.precision._named import NamedPrecision


class FSDPPrecision(NamedPrecision):
    """The named precision, since FSDP needs no class of its own."""

    def __init__(self, precision: PrecisionName, scaler: Any = None) -> None:
        super().__init__(precision)
        self._check_scaler(scaler)
