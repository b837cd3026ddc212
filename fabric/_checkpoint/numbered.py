"""A folder of checkpoints that are named by step.

`resume` takes the highest step, so the folder must hold one line of training. A new run may therefore not save below
an older run's steps. A run that has gone back to an earlier checkpoint may: the later ones that it has left behind get
an empty file beside them, NAME.superseded, and from then on are neither resumed nor deleted.
"""

import os
import re
from collections.abc import Iterable

from fabric._checkpoint import copying, manifest, saves, single_file
from fabric._checkpoint.storage import StoragePath, clear_temporaries
from fabric.errors import CheckpointError, CheckpointNotFoundError, ConfigError

NAME = r"checkpoint-(\d{8}|[1-9]\d{8,})\.(?:ckpt|shards)"
_SUPERSEDED = ".superseded"
_NAME_OF_PROGRESS = r"(last|latest|(checkpoint|ckpt|step|epoch)[-_]?0*[1-9]\d*)\.(ckpt|pth?)|last|checkpoint-\d+"
"""What other programs call the checkpoints of a run under way. `init.pt` or `best.ckpt` is no sign of one."""


def path_for(folder: StoragePath, step: int, sharded: bool) -> StoragePath:
    """The path of a step's checkpoint."""
    return folder / f"checkpoint-{step:08d}.{'shards' if sharded else 'ckpt'}"


def listing(folder: StoragePath) -> list[tuple[int, str]]:
    """The steps and names of the folder's checkpoints that are not superseded, the newest first."""
    if folder.kind() not in (None, "directory") or manifest.holds_checkpoint(folder):
        raise ConfigError(
            f"{folder} is one checkpoint or file, not a folder of numbered ones. Use fabric.load() or save()."
        )
    names = set(copying.readable_names(folder))
    matches = filter(None, (re.fullmatch(NAME, name) for name in names if name + _SUPERSEDED not in names))
    return sorted(((int(match[1]), match[0]) for match in matches), reverse=True)


def check_is_new_run(folder: StoragePath, has_used_it: bool) -> None:
    """`folder` has no numbered checkpoint that loads. Raise if a run is or should be there.

    `has_used_it` says that this run has loaded from the folder, so that other checkpoints there are no surprise.
    """
    places = [folder / name for _, name in listing(folder)]
    if link := next(filter(None, map(_dangling_link, (folder, *places))), None):
        raise CheckpointNotFoundError(
            f"{link} is a link to {os.readlink(link.path)}, which does not exist, so the run cannot be resumed. Mount "
            "its storage. For a new run, remove the link."
        )
    # A kill leaves at most one folder like this, since each save clears up after the last.
    if len(lacking := [place for place in places if (place / manifest.METADATA).kind()]) > 1:
        raise CheckpointError(
            f"{len(lacking)} checkpoints in {folder}, such as {lacking[0].name}, have their shards but no "
            f"{manifest.NAME}. Copy the run again with all its files. For a new run, give another folder."
        )
    others = [name for name in folder.names() if re.fullmatch(_NAME_OF_PROGRESS, name) and not re.fullmatch(NAME, name)]
    if others and not has_used_it:
        raise CheckpointError(
            f"{folder} holds {', '.join(others[:3])}{', ...' if others[3:] else ''}, but resume() takes only what "
            "fabric.checkpoint() has written, and would start from the beginning. To go on from one of those, call "
            "fabric.load() first. For a new run, give another folder."
        )


def _dangling_link(place: StoragePath) -> StoragePath | None:
    """The link that leads nowhere, if that is what this path or a folder above it is."""
    while place.local and place.kind() is None:
        if place.is_dangling():
            return place
        place = place.parent
    return None


def later_than(folder: StoragePath, step: int) -> list[str]:
    """The names of the checkpoints that `resume` would prefer to one of this step, the newest first."""
    return [name for number, name in listing(folder) if number > step and not _is_unfinished(folder / name)]


def prepare(folder: StoragePath, step: int) -> list[str]:
    """Before a save, delete what killed saves have left. Returns the names of the checkpoints that the step has."""
    same_step = []
    for number, name in listing(folder):
        place = folder / name
        if _is_unfinished(place):
            saves.remove_unfinished(place)
            place.remove_if_empty()
        elif number == step:
            same_step.append(name)
    clear_temporaries(folder, NAME)
    return same_step


def supersede(written: StoragePath, names: Iterable[str]) -> None:
    """Once `written` is committed, make `resume` take it, and pass over the checkpoints of these names."""
    if (own := written.parent / f"{written.name}{_SUPERSEDED}").kind():
        own.remove()
    for name in names:
        if not (marker := written.parent / f"{name}{_SUPERSEDED}").kind():
            with marker.create():
                pass


def _is_unfinished(place: StoragePath) -> bool:
    is_folder = place.name.endswith(".shards") and place.kind() == "directory"
    return is_folder and not (place / manifest.NAME).readable().kind()


def prune(written: StoragePath, step: int, keep: int | None, replaced: list[str]) -> None:
    """Once `written` is committed, delete all but the newest `keep` checkpoints up to its step.

    `replaced` is what `prepare` returned: a file for the same step is deleted too if `written` is a folder, and the
    other way round. One that is newer than that is another job's, which might be deleting `written` in its turn.
    """
    kept = 1
    for number, name in listing(written.parent):
        place, sharded = written.parent / name, name.endswith(".shards")
        if number > step or name == written.name or (number == step and name not in replaced):
            continue
        if number < step and _is_unfinished(place) and (place / manifest.METADATA).kind():
            saves.delete(place)  # a kill has left it half deleted
            continue
        if number < step and keep is None:
            continue
        if not _is_fabrics(place, sharded):
            continue
        if number < step and keep is not None and kept < keep:
            kept += 1
        elif sharded:
            saves.delete(place)
        else:
            copying.remove(place)


def _is_fabrics(place: StoragePath, sharded: bool) -> bool:
    """Whether fabric wrote this. Its name does not prove that."""
    try:
        return manifest.holds_checkpoint(place) if sharded else single_file.has_checksum(place.readable())
    except FileNotFoundError:  # another job has just deleted it
        return False
