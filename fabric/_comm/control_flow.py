"""`in_step` and `rank_zero_first`: a loop and a block of the user's own, which the ranks run together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fabric._comm.communicator import Communicator

T = TypeVar("T")


def in_step(comm: Communicator, iterable: Iterable[T]) -> Iterator[T]:
    """Yield items for as long as every rank has one."""
    iterator, end = iter(iterable), object()
    while True:
        item: Any = next(iterator, end)
        if comm.any("in_step", item is end):
            return
        yield item


@contextmanager
def run_first(comm: Communicator, goes_first: bool) -> Iterator[None]:
    """Run a block on the ranks that go first, then on the rest. An error in it is raised on all ranks."""

    def wait_for_all(error: BaseException | None = None) -> None:
        with comm.call("rank_zero_first", no_timeout=True):
            comm.propagate_error(error)

    # Every rank waits twice: once when the first ranks have run the block, and once when the rest have.
    if not goes_first:
        wait_for_all()
    try:
        yield
    except Exception as error:
        wait_for_all(error)
        raise
    wait_for_all()
    if goes_first:
        wait_for_all()
