"""Lightning's class for NVIDIA's Transformer Engine."""

from typing import Any

from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision


class TransformerEnginePrecision(Precision):
    """Exists for `isinstance`. It cannot be constructed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ConfigError(
            "Transformer Engine is not supported. Use precision='fp8-mixed', which trains with torchao's float8 layers."
        )
