"""Opening a checkpoint of either kind. This needs no Fabric, so `fabric inspect` and `consolidate` use it too."""

from collections.abc import Callable
from typing import Any

from fabric._checkpoint import folder, foreign_folder, manifest, single_file
from fabric._checkpoint.storage import StoragePath
from fabric._checkpoint.version import KEY, check_version
from fabric.errors import CheckpointError, CheckpointNotFoundError


def _is_folder(place: StoragePath) -> bool:
    kind = place.kind()
    if kind is None:
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {place}. Check the path; in a job, every rank must be able to see it."
        )
    return kind == "directory"


def _is_foreign(place: StoragePath) -> bool:
    """Whether a folder is torch's or Lightning's. One of fabric's own is not listed, since it may hold many files."""
    return not (place / manifest.NAME).readable().kind() and foreign_folder.holds_checkpoint(place)


def is_foreign_folder(place: StoragePath) -> bool:
    """Whether `torch.distributed.checkpoint` has written this."""
    return place.kind() == "directory" and _is_foreign(place)


def verify(place: StoragePath, rank: int = 0, ranks: int = 1) -> bool:
    """Raise if a file that this rank checks is damaged. Returns whether it had checksums to check."""
    place = place.readable()
    if _is_folder(place):
        if _is_foreign(place):
            return False
        manifest.verify(place, rank, ranks)
        return True
    return rank == 0 and single_file.verify(place)


def read(
    place: StoragePath,
    read_file: Callable[[StoragePath], Any],
    rank: int = 0,
    ranks: int = 1,
    weights_only: bool = True,
) -> Any:
    """The checkpoint's tree. `read_file` reads one torch file. A folder's tensors are read on demand.

    `weights_only` is for the values that torch's own writer pickles among the shards.
    """
    place = place.readable()
    if not _is_folder(place):
        saved = read_file(place)
    elif _is_foreign(place):
        saved = foreign_folder.read(place, read_file, weights_only)
    else:
        saved = folder.read(place, read_file, rank, ranks)
    if isinstance(saved, dict) and KEY in saved:
        check_version(place, saved[KEY].get("version") if isinstance(saved[KEY], dict) else None)
    return saved


def identity(place: StoragePath) -> Any:
    """A value that changes when a save replaces or deletes the checkpoint."""
    try:
        place = place.readable()
        return manifest.read(place)["save"] if _is_folder(place) else single_file.ending(place)
    except (CheckpointError, OSError, ValueError):  # the load itself says what is wrong; a web server may not seek
        return None
