"""Opening a checkpoint of either kind. `verify` and `read` need no job, so the `fabric` command uses them too."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from fabric._checkpoint.format import single_file, tensors
from fabric._checkpoint.format.version import KEY, check_version
from fabric._checkpoint.rank_zero import on_rank_zero
from fabric._checkpoint.sharded import folder, manifest, torch_folder
from fabric._comm.communicator import Communicator
from fabric._core.tensors import shards
from fabric._storage import pointers
from fabric._storage.paths import StoragePath
from fabric.errors import CheckpointError, CheckpointNotFoundError


def open_checkpoint(
    place: StoragePath,
    comm: Communicator,
    weights_only: bool,
    checks_sums: bool,
    mapped: bool = True,
    keys_like: Any = None,
) -> Any:
    """The checkpoint's tree, once all ranks have verified and opened it. All ranks call this.

    torch's own folders hold every key as text. Where the state `keys_like` has numbers, they become numbers again.
    """

    def read_tree() -> Any:
        read_file = partial(single_file.read, weights_only=weights_only, lazy=mapped)
        saved = read(place, read_file, comm.rank, comm.size, weights_only)
        is_foreign = isinstance(keys_like, Mapping) and type(saved) is dict and is_foreign_folder(place)
        return torch_folder.with_number_keys(saved, keys_like) if is_foreign else saved

    def check_not_replaced() -> None:
        """The ranks open a checkpoint at different moments, and must not end up with parts of two."""
        if before is not None and identity(place) != before:
            raise CheckpointError(f"Another job has saved to {place} while it was being read. Load it again.")

    before = on_rank_zero(comm, lambda: identity(place))
    if checks_sums:
        comm.run_or_raise_all(lambda: verify(place, comm.rank, comm.size))
    saved = comm.run_or_raise_all(read_tree)
    on_rank_zero(comm, check_not_replaced)
    return saved


def without_dtensors(saved: Any, name: object) -> Any:
    """Refuse a file of `torch.save` that holds one rank's shards. A DTensor that is whole becomes a plain tensor.

    Nothing may compute with such a DTensor before, since it would wait for the ranks of the job that saved it.
    """

    def whole(tensor: Any) -> Any:
        if not shards.is_sharded(tensor):
            return tensor
        if shards.to_local(tensor).shape != tensor.shape or any(one.is_partial() for one in tensor.placements):
            raise CheckpointError(
                f"{name} holds only one rank's shards of its tensors, as torch.save() writes them under FSDP or tensor "
                "parallelism. The other shards are not in it. Save with fabric.save() on all ranks, or give "
                "torch.save() what fabric.full_state_dict(model) returns."
            )
        return shards.to_local(tensor)

    return tensors.map_once(whole, saved)


def _is_folder(place: StoragePath) -> bool:
    kind = place.kind()
    if kind is None:
        raise CheckpointNotFoundError(
            f"There is no checkpoint at {place}. Check the path; in a job, every rank must be able to see it."
        )
    return kind == "directory"


def _is_foreign(place: StoragePath) -> bool:
    """Whether a folder is torch's or Lightning's. One of fabric's own is not listed, since it may hold many files."""
    return not pointers.readable(place / manifest.NAME).kind() and torch_folder.holds_checkpoint(place)


def is_foreign_folder(place: StoragePath) -> bool:
    """Whether `torch.distributed.checkpoint` has written this."""
    return place.kind() == "directory" and _is_foreign(place)


def verify(place: StoragePath, rank: int = 0, ranks: int = 1) -> bool:
    """Raise if a file that this rank checks is damaged. Returns whether it had checksums to check."""
    place = pointers.readable(place)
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
    place = pointers.readable(place)
    if not _is_folder(place):
        saved = without_dtensors(read_file(place), place)
    elif _is_foreign(place):
        saved = torch_folder.read(place, read_file, weights_only)
    else:
        saved = folder.read(place, read_file, rank, ranks)
    if isinstance(saved, dict) and KEY in saved:
        check_version(place, saved[KEY].get("version") if isinstance(saved[KEY], dict) else None)
    return saved


def identity(place: StoragePath) -> Any:
    """A value that changes when a save replaces or deletes the checkpoint."""
    try:
        place = pointers.readable(place)
        return manifest.read(place)["save"] if _is_folder(place) else single_file.ending(place)
    except (CheckpointError, OSError, ValueError):  # the load itself says what is wrong; a web server may not seek
        return None
