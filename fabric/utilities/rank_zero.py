"""Doing something once in a job, from code that has no Fabric at hand."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from typing_extensions import override

from fabric._core.process.log import logger
from fabric._launch.detect import current_rank

P = ParamSpec("P")
T = TypeVar("T")


class _RankZeroOnly:
    """Decorates a function so that it runs on rank 0 alone. It is an object so that its `rank` is always current."""

    __name__ = "rank_zero_only"
    _assigned_rank: int | None = None

    @property
    def rank(self) -> int:
        """This process's index in the job. A value that is assigned to it holds until a job has started."""
        if self._assigned_rank is not None and current_rank.recorded_ranks() is None:
            return self._assigned_rank
        return current_rank.ranks().global_rank

    @rank.setter
    def rank(self, rank: int) -> None:
        self._assigned_rank = rank

    def __call__(self, fn: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
        from lightning_utilities.core import rank_zero

        guarded = rank_zero.rank_zero_only(fn, default)

        @functools.wraps(fn)
        def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if current_rank.is_replica_thread():  # lightning-utilities keeps one rank for a whole process
                return fn(*args, **kwargs) if self.rank == 0 else default
            rank_zero.rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
            return guarded(*args, **kwargs)

        return on_rank_zero

    @override
    def __reduce__(self) -> str:
        """Like a function, it is pickled and copied by name."""
        return self.__name__


rank_zero_only = _RankZeroOnly()
"""Decorates a function so that it runs on rank 0 alone. Other ranks get `default`, and do not wait.

Example:
    ```python
    @rank_zero_only
    def write_report(path): ...
    ```
"""


def rank_zero_info(message: object, *args: Any, stacklevel: int = 2) -> None:
    """Print to stderr on rank 0. `args` fill the message's `%s`, as in `logging`. `stacklevel` has no effect.

    Example:
        `rank_zero_info("saved step %d", step)`
    """
    if rank_zero_only.rank == 0:
        print(str(message) % args if args else message, file=sys.stderr)


def rank_zero_warn(message: str | Warning, stacklevel: int = 2, **kwargs: Any) -> None:
    """`warnings.warn` on rank 0. By default it points at the caller.

    Example:
        `rank_zero_warn("The validation set is empty.")`
    """
    if rank_zero_only.rank == 0:
        warnings.warn(message, stacklevel=stacklevel, **kwargs)


class LightningDeprecationWarning(DeprecationWarning):
    """The category of `rank_zero_deprecation`."""


def _get_rank() -> int:
    return rank_zero_only.rank


def rank_prefixed_message(message: str, rank: int | None) -> str:
    """The message with the rank before it, if there is one."""
    return message if rank is None else f"[rank: {rank}] {message}"


def rank_zero_debug(message: object, *args: Any, **kwargs: Any) -> None:
    """Log on rank 0, at the level DEBUG of the logger "fabric"."""
    if rank_zero_only.rank == 0:
        logger.debug(message, *args, **kwargs)


def rank_zero_deprecation(message: str | Warning, stacklevel: int = 2, **kwargs: Any) -> None:
    """`rank_zero_warn` for something deprecated."""
    rank_zero_warn(message, stacklevel + 1, **{"category": LightningDeprecationWarning, **kwargs})


class WarningCache(set[str]):
    """Gives each message once, on rank 0."""

    def warn(self, message: str, stacklevel: int = 2, **kwargs: Any) -> None:
        if self._is_new(message):
            rank_zero_warn(message, stacklevel + 1, **kwargs)

    def deprecation(self, message: str, stacklevel: int = 2, **kwargs: Any) -> None:
        if self._is_new(message):
            rank_zero_deprecation(message, stacklevel + 1, **kwargs)

    def info(self, message: str, **kwargs: Any) -> None:
        if self._is_new(message):
            rank_zero_info(message, **kwargs)

    def _is_new(self, message: str) -> bool:
        is_new = message not in self
        self.add(message)
        return is_new
