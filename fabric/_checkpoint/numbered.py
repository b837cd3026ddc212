"""A folder of checkpoints that are named by step.

`resume` takes the highest step, so the folder must hold one line of training. A new run may therefore not save below
an older run's steps. A run that has gone back to an earlier checkpoint may: the later ones that it has left behind get
an empty file beside them, NAME.superseded, and from then on are neither resumed nor deleted.
"""

import os
import re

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


def check_is_new_run(folder: StoragePath, has_loaded_from_it: bool) -> None:
    """`folder` has no numbered checkpoint that loads. Raise if a run is or should be there.

    Checkpoints under other names are no reason to raise once this run has loaded from the folder.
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
    if others and not has_loaded_from_it:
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


class History:
    """What this run has loaded and saved, which decides whether it may save below a folder's highest step."""

    def __init__(self) -> None:
        self._has_resumed = False
        """A resumed run repeats steps, and so may go back in any folder, such as one for its best checkpoints."""
        self._loaded_folders: set[str] = set()
        self._saved_steps: dict[str, int] = {}
        """On rank 0, for each folder, the step that was last saved there since the last load."""

    def note_load(self, folder: StoragePath, is_resume: bool) -> None:
        self._has_resumed |= is_resume
        self._loaded_folders.add(_key(folder))
        self._saved_steps.clear()

    def has_loaded_from(self, folder: StoragePath) -> bool:
        return _key(folder) in self._loaded_folders

    def longer_run(self, folder: StoragePath, step: int) -> str | None:
        """The name of an older run's checkpoint that `resume` would prefer to one of this step."""
        if _key(folder) in self._saved_steps:  # a later one that has appeared since is that of a job beside this one
            is_continued = step >= self._saved_steps[_key(folder)]
        else:
            is_continued = self._has_resumed or self.has_loaded_from(folder)
        return None if is_continued else next(iter(_later_than(folder, step)), None)

    def note_save(self, written: StoragePath, step: int) -> None:
        """Once `written` is committed, make `resume` take it, and pass over what the run has left behind."""
        folder = written.parent
        if (own := folder / f"{written.name}{_SUPERSEDED}").kind():
            own.remove()
        for name in () if _key(folder) in self._saved_steps else _later_than(folder, step):
            with (folder / f"{name}{_SUPERSEDED}").create():
                pass
        self._saved_steps[_key(folder)] = step


def _key(folder: StoragePath) -> str:
    return os.path.realpath(folder.path) if folder.local else str(folder)


def _later_than(folder: StoragePath, step: int) -> list[str]:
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
