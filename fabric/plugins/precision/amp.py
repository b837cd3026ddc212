"""Lightning's class for mixed precision."""

from typing import Any

from fabric._core.config.settings import PrecisionName
from fabric.plugins.precision._named import NamedPrecision


class MixedPrecision(NamedPrecision):
    """`"16-mixed"` or `"bf16-mixed"`. Autocast runs on the Fabric's device, whatever `device` says."""

    names = ("16-mixed", "bf16-mixed")

    def __init__(self, precision: PrecisionName, device: str | None = None, scaler: Any = None) -> None:
        super().__init__(precision)
        self._check_scaler(scaler)
        self.device = device
