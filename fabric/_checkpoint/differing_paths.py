"""A save or a load to which the ranks give different paths: by chance, as with the time in them, or on purpose."""

import re

from fabric._core.process.log import logger
from fabric._storage.paths import StoragePath
from fabric.errors import MismatchError


def choose_path(paths: list[str], rank: int) -> tuple[StoragePath, MismatchError | None]:
    """Rank 0's path, and an error if each rank means a file of its own."""
    first = StoragePath.of(paths[0])
    if _differ_by_rank_number(paths):
        return first, MismatchError(
            f"Rank 0 gave the path {first} and rank 1 gave {StoragePath.of(paths[1])}, but a checkpoint is one for the "
            "whole job, and only rank 0's path is used. Give all ranks the same one, and each gets its own values "
            "back. For a file of each rank's own, use torch.save and torch.load."
        )
    if rank == 0:
        logger.info("the ranks gave different paths, and all use rank 0's, %s", first)
    return first, None


def _differ_by_rank_number(paths: list[str]) -> bool:
    """Whether these are the paths of a pattern such as `f"state-{rank}.ckpt"`."""
    return any(
        all(path == f"{paths[0][: zero.start()]}{rank}{paths[0][zero.end() :]}" for rank, path in enumerate(paths))
        for zero in re.finditer(r"(?<!\d)0(?!\d)", paths[0])
    )
