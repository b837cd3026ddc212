"""Between `Fabric.log` and the loggers."""

from collections.abc import Mapping
from typing import Any

from fabric.strategies import Strategy


class Logbook:
    def __init__(self, loggers: list[Any], strategy: Strategy) -> None:
        self.loggers, self._strategy = loggers, strategy

    def start(self) -> None:
        """Called on all ranks once they have met, perhaps more than once."""

    def log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if self._strategy.is_global_zero:
            for logger in self.loggers:
                logger.log_metrics(dict(metrics), step)

    def flush(self) -> None:
        """Called before each save."""
