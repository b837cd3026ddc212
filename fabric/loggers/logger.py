"""What a logger is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Logger(ABC):
    """A base for your own logger. It is optional: `Fabric` takes any object that has `log_metrics`.

    Example:
        ```python
        class Printer(Logger):
            def log_metrics(self, metrics, step=None):
                print(step, metrics)
        ```
    """

    group_separator = "/"

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record values. `Fabric.log` calls this on rank 0, with tensors turned into numbers."""

    def log_hyperparams(self, params: Any) -> None:
        """Record the run's settings: a dict, a `Namespace` or a dataclass."""

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Record the model's graph, if the format has a place for one."""

    def save(self) -> None:
        """Write out what is buffered. Fabric calls this before each checkpoint, and at exit."""

    def finalize(self, status: str = "success") -> None:
        """Write out everything, at the end of a run."""
        self.save()

    @property
    def log_dir(self) -> str | None:
        """The folder of this run, if there is one."""
        return None
