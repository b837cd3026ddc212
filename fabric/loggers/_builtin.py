"""What fabric's own loggers share: rank 0 is the one writer, and chooses a version that all ranks then know."""

import os
import re
from abc import abstractmethod
from typing import Any

from fabric._launch.detect import current_rank
from fabric.errors import ConfigError
from fabric.loggers._values import flatten_metrics
from fabric.loggers.logger import Logger


class BuiltinLogger(Logger):
    """A logger that may be called on every rank, and that knows the Fabric which was given it."""

    _log_queue: Any = None
    """The `LogQueue` of that Fabric."""
    _prefix = ""

    @property
    @abstractmethod
    def version(self) -> int | str | None:
        """What tells this run from others."""

    @abstractmethod
    def _set_version(self, version: Any) -> None:
        """Take rank 0's version."""

    def _before_spawn(self) -> None:
        """Choose the version in the caller of `launch(function)`, so that the caller knows it afterwards."""
        self._set_version(self.version)

    def _before_first_entry(self) -> None:
        """Called on rank 0 at the first `Fabric.log`, whose values may not arrive until Python is shutting down."""

    @property
    def _is_writer(self) -> bool:
        return (self._log_queue.strategy.global_rank if self._log_queue else current_rank.ranks().global_rank) == 0

    def _deliver_queued(self) -> None:
        if self._log_queue:
            self._log_queue.deliver()

    def _prefixed(self, metrics: Any) -> dict[str, Any]:
        flat = flatten_metrics(metrics, self._takes_as_is)
        return {f"{self._prefix}-{name}": value for name, value in flat.items()} if self._prefix else flat

    def _takes_as_is(self, value: Any) -> bool:
        """Whether the library behind this logger has its own way to record such a value."""
        return False


def expand(path: str | os.PathLike[str]) -> str:
    """A path with `~` and environment variables replaced."""
    return os.path.expanduser(expand_variables(path))


def expand_variables(path: str | os.PathLike[str]) -> str:
    """A path with environment variables replaced. One that is not set is an error, unless a folder has that name."""
    text = os.fspath(path)
    for match in re.finditer(r"\$\{?([A-Za-z_]\w*)[^/$]*", text, re.ASCII):
        up_to_it = os.path.expanduser(os.path.expandvars(text[: match.end()]))
        if match[1] not in os.environ and not os.path.isdir(up_to_it):
            raise ConfigError(
                f"The path {text!r} has the variable {match[1]}, which is not set. Set it, or leave it out."
            )
    return os.path.expandvars(text)
