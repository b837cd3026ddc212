"""What rank 0 does or decides for the whole job: work on files, and the path of a checkpoint."""

from collections.abc import Callable
from typing import Any, TypeVar

from fabric._comm.communicator import Communicator
from fabric._storage.paths import StoragePath
from fabric.errors import MismatchError

T = TypeVar("T")


def on_rank_zero(comm: Communicator, work: Callable[[], Any]) -> Any:
    """Run `work` on rank 0 while the others wait, and get None. If it fails, all ranks raise."""
    return comm.run_or_raise_all(work if comm.rank == 0 else lambda: None)


def from_rank_zero(comm: Communicator, work: Callable[[], T]) -> T:
    """Like `on_rank_zero`, but all ranks get the result."""
    return comm.broadcast(on_rank_zero(comm, work))


def rank_zero_path(comm: Communicator, path: Any) -> tuple[StoragePath, MismatchError | None]:
    """The path that rank 0 gave, and an error if each rank means a file of its own."""
    place = comm.run_or_raise_all(lambda: StoragePath.of(path))
    paths = comm.all_gather_object(place.url)
    if len(set(paths)) == 1:
        return place, None
    from fabric._checkpoint.differing_paths import choose_path

    return choose_path(paths, comm.rank)
