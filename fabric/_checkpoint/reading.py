"""Opening a checkpoint of either kind. Needs no job, so the command uses it too."""

from typing import Any

from fabric._checkpoint import single_file
from fabric._checkpoint.storage import Place
from fabric._checkpoint.version import KEY, check_version
from fabric._core import tree
from fabric.errors import CheckpointNotFoundError


def _is_folder(place: Place) -> bool:
    kind = place.kind()
    if kind is None:
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {place}. Check the path; every rank must be able to see it."
        )
    return kind == "directory"


def verify(place: Place, rank: int = 0, ranks: int = 1) -> bool:
    """Raise if this rank's share of the files is damaged. Returns whether it had checksums to check."""
    if _is_folder(place):
        from fabric._checkpoint import folder  # torch.distributed.checkpoint is slow to import

        return folder.verify(place, rank, ranks)
    return rank == 0 and single_file.verify(place)


def read(place: Place, weights_only: bool, lazy: bool) -> Any:
    """The checkpoint's tree. A folder's tensors are always read on demand, and with `lazy` a file's too."""
    if _is_folder(place):
        from fabric._checkpoint import folder

        saved = folder.read(place, weights_only)
    else:
        saved = single_file.read(place, weights_only, lazy)
    if isinstance(saved, dict) and KEY in saved:
        check_version(place, saved[KEY].get("version") if isinstance(saved[KEY], dict) else None)
    return saved


def is_tensor(leaf: Any) -> bool:
    """Whether a leaf of what `read` gave is a tensor, or stands for one."""
    return type(leaf).__module__ == "fabric._checkpoint.folder" or hasattr(leaf, "untyped_storage")


def in_memory(saved: Any, mapped: bool) -> Any:
    """The tree with every tensor read, and tied to no file."""

    def load(_: tree.Path, leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        return leaf[...] if not hasattr(leaf, "untyped_storage") else leaf.detach().clone() if mapped else leaf

    return tree.map_leaves(load, saved)
