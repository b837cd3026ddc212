"""The base of Lightning's precision classes. Each is a `Precision` that takes only some of the names."""

from typing import Any, ClassVar

import torch
from typing_extensions import override

from fabric._core.config.settings import PrecisionName
from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision

_SCALER_DEFAULTS = {"scale": 2.0**16, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


class _ByName(type):
    """Under Lightning, `Fabric(precision="bf16-mixed")` has a `MixedPrecision`. Here that is a plain `Precision`."""

    names: tuple[str, ...]

    @override
    def __instancecheck__(cls, instance: Any) -> bool:
        if type(instance) is Precision and "names" in vars(cls) and cls is not NamedPrecision:
            return instance.precision in cls.names
        return super().__instancecheck__(instance)


class NamedPrecision(Precision, metaclass=_ByName):
    """A subclass that has `names` of its own also counts a plain `Precision` of such a name as an instance."""

    names: ClassVar[tuple[str, ...]] = ("32-true", "16-true", "bf16-true", "16-mixed", "bf16-mixed")

    def __init__(self, precision: PrecisionName | None = None) -> None:
        super().__init__(precision)
        if self.precision not in self.names:
            raise ConfigError(
                f"{type(self).__name__} does not take precision={precision!r}. Give one of {', '.join(self.names)}."
            )

    def _check_scaler(self, scaler: Any) -> None:
        """A scaler is accepted if it would do what the built-in loss scale does."""
        if scaler is None:
            return
        settings = scaler.state_dict() if isinstance(scaler, torch.GradScaler) else {}
        if not self.scales_loss or any(settings.get(name) != value for name, value in _SCALER_DEFAULTS.items()):
            raise ConfigError(
                f"scaler={scaler!r} cannot be used. The loss is scaled in fp16 alone, and always with the default "
                "settings of torch's GradScaler. Remove it."
            )
