"""A folder of checkpoints that are named by step: which ones it holds, and which may be deleted. Rank 0 calls these.

A checkpoint is deleted only once a newer one is committed, and never for one that is known to be worse. So one whose
weights hold NaN or inf has `.nonfinite` in its name, and takes the place only of others like it.

`resume` takes the highest step, so the folder must hold one line of training. When a run goes back to an earlier
checkpoint, the later ones get an empty file beside them, NAME.superseded, and are then neither resumed nor deleted.
"""

import contextlib
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from fabric._checkpoint.format import single_file
from fabric._checkpoint.sharded import commit_protocol, manifest
from fabric._storage import pointers
from fabric._storage.paths import StoragePath, clear_temporaries, partial_copies
from fabric.errors import CheckpointError, CheckpointNotFoundError, ConfigError

NAME = r"checkpoint-(\d{8}|[1-9]\d{8,})(\.nonfinite)?\.(ckpt|shards)"
_SUPERSEDED = ".superseded"
_NAME_OF_PROGRESS = r"(last|latest|(checkpoint|ckpt|step|epoch)[-_]?0*[1-9]\d*)\.(ckpt|pth?)|last|checkpoint-\d+"
"""What other programs call the checkpoints of a run under way. `init.pt` or `best.ckpt` is no sign of one."""


class Entry(NamedTuple):
    """A numbered checkpoint, as its name describes it."""

    step: int
    is_finite: bool
    is_sharded: bool

    @property
    def name(self) -> str:
        """Its name in the folder."""
        mark, suffix = "" if self.is_finite else ".nonfinite", "shards" if self.is_sharded else "ckpt"
        return f"checkpoint-{self.step:08d}{mark}.{suffix}"


def listing(folder: StoragePath) -> list[Entry]:
    """The folder's checkpoints that are not superseded, the newest first."""
    if folder.kind() not in (None, "directory") or manifest.holds_checkpoint(folder):
        raise ConfigError(
            f"{folder} is one checkpoint or file, not a folder of numbered ones. Use fabric.load() or save()."
        )
    names = set(pointers.readable_names(folder))
    matches = filter(None, (re.fullmatch(NAME, name, re.ASCII) for name in names if name + _SUPERSEDED not in names))
    return sorted((Entry(int(match[1]), not match[2], match[3] == "shards") for match in matches), reverse=True)


def is_unfinished(folder: StoragePath, entry: Entry) -> bool:
    """Whether it is certain that this is a save which was killed or is under way, and has never been a checkpoint."""
    if entry.is_sharded:
        return (folder / entry.name).kind() == "directory" and commit_protocol.is_unfinished(folder / entry.name)
    return bool(partial_copies(folder, re.escape(entry.name)))


def later_than(folder: StoragePath, step: int) -> list[Entry]:
    """The checkpoints that `resume` would try before one of this step."""
    return [entry for entry in listing(folder) if entry.step > step and not is_unfinished(folder, entry)]


def check_is_new_run(folder: StoragePath, has_loaded_from_it: bool) -> None:
    """`folder` has no numbered checkpoint to resume. Raise if a run is or should be there.

    Checkpoints under other names are no reason to raise once this run has loaded from the folder.
    """
    check_is_mounted(folder)
    if has_loaded_from_it:
        return
    # A kill leaves at most one empty folder, since each save clears up after the last.
    if len(empty := [entry for entry in listing(folder) if entry.is_sharded and not (folder / entry.name).names()]) > 1:
        raise CheckpointError(
            f"{len(empty)} checkpoints in {folder}, such as {empty[0].name}, have lost all their files. Copy the run "
            "again. For a new run, give another folder."
        )
    names = folder.names()
    if superseded := [name for name in names if re.fullmatch(NAME, name) and name + _SUPERSEDED in names]:
        raise CheckpointError(
            f"{folder} holds only checkpoints that a run has gone back from, such as {superseded[-1]}. To go on from "
            f"that, delete {superseded[-1]}{_SUPERSEDED}. For a new run, give another folder."
        )
    if others := [name for name in names if re.fullmatch(_NAME_OF_PROGRESS, name) and not re.fullmatch(NAME, name)]:
        raise CheckpointError(
            f"{folder} holds {', '.join(others[:3])}{', ...' if others[3:] else ''}, but resume() takes only what "
            "fabric.checkpoint() has written, and would start from the beginning. To go on from one of those, call "
            "fabric.load() first. For a new run, give another folder."
        )


def check_is_mounted(place: StoragePath) -> None:
    """Raise if this path, or a folder above it, is a link that leads nowhere."""
    while place.local and place.kind() is None:
        if place.is_link():
            raise CheckpointNotFoundError(
                f"{place} is a link to {os.readlink(place.path)}, which does not exist, so the run cannot be resumed. "
                "Mount its storage. For a new run, remove the link."
            )
        place = place.parent


def prepare(folder: StoragePath, new: Entry, passed_over: Collection[Entry]) -> list[Entry]:
    """Before a save, delete what killed saves have left. Returns the checkpoints that the new one's step has.

    What `resume` passes over must not keep a run from saving that step again, even where it cannot be replaced.
    """
    place = folder / new.name
    if place.kind() and (new in passed_over or (folder / f"{new.name}{_SUPERSEDED}").kind()):
        if place.kind() == "other":
            place.remove()
        elif not place.can_replace():
            _delete(folder, new)
    clear_temporaries(folder, NAME)
    same_step = []
    for entry in listing(folder):
        if entry.is_sharded and is_unfinished(folder, entry):
            commit_protocol.remove_unfinished(folder / entry.name)
            (folder / entry.name).remove_if_empty()
        elif entry.step == new.step:
            same_step.append(entry)
    return same_step


def supersede_later(folder: StoragePath, written: Entry) -> None:
    """Make `resume` pass over the checkpoints that the run has left behind by going back."""
    for entry in later_than(folder, written.step):
        if entry.is_finite or not written.is_finite:  # it passes over the others anyway, and `keep` may delete them
            with contextlib.suppress(FileExistsError), (folder / f"{entry.name}{_SUPERSEDED}").create():
                pass


def reinstate(folder: StoragePath, written: Entry) -> None:
    """Make `resume` see a checkpoint that has replaced a superseded one."""
    if (marker := folder / f"{written.name}{_SUPERSEDED}").kind():
        marker.remove()


def prune(
    folder: StoragePath, written: Entry, keep: int | None, replaced: Collection[Entry], passed_over: Collection[Entry]
) -> None:
    """Once `written` is committed, delete what is older than the newest `keep` good checkpoints up to its step.

    `replaced` is what `prepare` returned: a file for the same step is deleted too if `written` is a folder, and the
    other way round. One that is newer than that is another job's, which might be deleting `written` in its turn.
    """
    entries = listing(folder)
    if written not in entries or is_unfinished(folder, written):  # another job has deleted it
        return
    kept = 1
    for entry in entries:
        if entry.step > written.step or entry == written or (entry.is_finite and not written.is_finite):
            continue
        if entry.step == written.step:
            is_outdated = entry in replaced
        else:
            is_outdated = keep is not None and kept >= keep
            is_good = entry.is_finite == written.is_finite and entry not in passed_over
            if keep is not None and is_good and not is_outdated:
                kept += _is_committed(folder, entry)
        if is_outdated and _is_fabrics(folder, entry):
            _delete(folder, entry)


def _is_committed(folder: StoragePath, entry: Entry) -> bool:
    """Whether fabric has finished writing this. Its name does not prove that."""
    place = folder / entry.name
    try:
        if entry.is_sharded:
            return manifest.holds_checkpoint(place)
        return single_file.has_checksum(pointers.readable(place))
    except FileNotFoundError:  # another job has just deleted it
        return False


def _is_fabrics(folder: StoragePath, entry: Entry) -> bool:
    """A folder that has lost its manifest, as when a kill has left it half deleted, is known by its other files."""
    if entry.is_sharded:
        return any(map(manifest.SAVE_FILE.fullmatch, (folder / entry.name).names()))
    return _is_committed(folder, entry)


def _delete(folder: StoragePath, entry: Entry) -> None:
    if entry.is_sharded:
        commit_protocol.delete(folder / entry.name)
    else:
        pointers.remove_with_pointer(folder / entry.name)
