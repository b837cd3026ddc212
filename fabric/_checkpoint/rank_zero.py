"""What rank 0 does or decides for the whole job: work on files, and the path of a checkpoint."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from fabric._comm.communicator import Communicator
from fabric._core.process.log import logger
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
    """The path that rank 0 gave, and an error if each rank means a file of its own.

    The ranks' paths may also differ by chance, for instance if they contain the current time.
    """
    place = comm.run_or_raise_all(lambda: StoragePath.of(path))
    paths = comm.all_gather_object(place.url)
    first, error = place if paths[0] == place.url else StoragePath.of(paths[0]), None
    if len(paths) > 1 and _differ_by_rank_number(paths):
        error = MismatchError(
            f"Rank 0 gave the path {first} and rank 1 gave {StoragePath.of(paths[1])}, but a checkpoint is one for the "
            "whole job, and only rank 0's path is used. Give all ranks the same one, and each gets its own values "
            "back. For a file of each rank's own, use torch.save and torch.load."
        )
    elif comm.rank == 0 and len(set(paths)) > 1:
        logger.info("the ranks gave different paths, and all use rank 0's, %s", first)
    return first, error


def _differ_by_rank_number(paths: list[str]) -> bool:
    """Whether these are the paths of a pattern such as `f"state-{rank}.ckpt"`."""
    return any(
        all(path == f"{paths[0][: zero.start()]}{rank}{paths[0][zero.end() :]}" for rank, path in enumerate(paths))
        for zero in re.finditer(r"(?<!\d)0(?!\d)", paths[0])
    )
