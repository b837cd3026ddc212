"""What a logger is."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fabric.utilities.rank_zero import rank_zero_only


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


class _DummyExperiment:
    """Stands for a logger's `experiment` on ranks other than 0. It takes any call, such as `.config.update(...)`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> Any:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def rank_zero_experiment(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Decorate a logger's `experiment`, so that it is made on rank 0 alone."""

    @functools.wraps(fn)
    def experiment(self: Any) -> Any:
        return fn(self) if rank_zero_only.rank == 0 else _DummyExperiment()

    return experiment
