"""Doing something once in a job, from code that has no Fabric at hand."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fabric._launch.current import global_rank

P = ParamSpec("P")
T = TypeVar("T")


def rank_zero_only(fn: Callable[P, T], default: T | None = None) -> Callable[P, T | None]:
    """Decorate a function so that it runs on rank 0 alone. Other ranks get `default`, and do not wait."""

    @functools.wraps(fn)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return fn(*args, **kwargs) if global_rank() == 0 else default

    return on_rank_zero


def rank_zero_info(message: object, *args: Any) -> None:
    """Print to stderr on rank 0. `args` fill the message's `%s`, as in `logging`."""
    if global_rank() == 0:
        print(str(message) % args if args else message, file=sys.stderr)


def rank_zero_warn(message: str | Warning, stacklevel: int = 2, **kwargs: Any) -> None:
    """`warnings.warn` on rank 0. By default it points at the caller."""
    if global_rank() == 0:
        warnings.warn(message, stacklevel=stacklevel, **kwargs)
