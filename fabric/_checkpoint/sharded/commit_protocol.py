"""Which files in a sharded checkpoint's folder may be deleted, when more than one job may be saving to it.

A save's files may be deleted only if that save is not the committed one, and can no longer commit. This does not rely
on locks, since object stores have none, and some cluster file systems have locks that other machines do not see.

- A save makes its *marker*, `.saving_ID`, before any other file, and deletes it once it has committed.
- To commit, it writes its manifest under a temporary name, then checks that its marker is still there, then renames.
- To cancel a save, another replaces the marker by `.cancelled_ID`, withdraws the temporary manifest, and then reads
  the manifest.

In any order of these steps, either the commit fails or the other job sees it. Locks only avoid needless failures: a
marker that is locked belongs to a save that is alive, and is left alone. Without locks, a save that begins cannot tell
a killed save from a slow one, and so cancels it.

Files that have neither marker were committed once. If the manifest is missing, as in a copy that has left it out, they
may be all that is left of a run, and so they stay until another save has been committed in their place.
"""

import contextlib
import re
import time
from collections.abc import Iterator

from fabric._checkpoint.sharded import manifest
from fabric._storage import local_files, pointers
from fabric._storage.paths import StoragePath, partial_copies, temporary_for
from fabric.errors import CheckpointError, DamagedCheckpointError, IncompleteCheckpointError

_OWN_FILE = re.compile(
    rf"{manifest.SAVE_FILE.pattern}|\.(?:saving|cancelled)_([0-9a-f]{{8}})"
    r"|\.manifest\.json\.([0-9a-f]{8})\.fabric-tmp"
)
_COMMIT_SECONDS = 3600
"""A temporary manifest that is older than this was left by a kill, and no copy of it is under way."""


@contextlib.contextmanager
def under_way(folder: StoragePath, save: str) -> Iterator[None]:
    """On rank 0, around a save: mark it, and afterwards delete its own files if it has failed, or else the old ones."""
    is_new_folder = not folder.kind()
    try:
        with _marker(folder, save).create():
            pass
        with _locked(_marker(folder, save)):
            yield
    except BaseException:
        with contextlib.suppress(OSError):  # the failure that led here is the one to report
            _cancel(folder, save)
            _remove_ended(folder, failed=save)
            if is_new_folder:
                folder.remove_if_empty()
        raise
    _marker(folder, save).remove()
    _remove_ended(folder)
    _publish_metadata(folder)


def commit(folder: StoragePath, save: str, files: dict[str, dict[str, int]], like: StoragePath | None) -> None:
    """Make the files of `save` the checkpoint. The manifest gets the mode of `like`."""
    temporary = temporary_for(folder / manifest.NAME, save)
    with temporary.create(like) as writer:
        writer.write(manifest.dumps(save, files))
    check_not_cancelled(folder, save)
    temporary.rename(folder / manifest.NAME)


def check_not_cancelled(folder: StoragePath, save: str) -> None:
    """Raise if another job has cancelled this save."""
    if not _marker(folder, save).kind():
        raise CheckpointError(
            f"{folder} was not saved: another job has begun a save to it, and has taken this one for a killed one. "
            "Stop one of the jobs, or give each a folder of its own."
        )


def is_unfinished(folder: StoragePath) -> bool:
    """Whether it is certain that no save to this folder has been committed."""
    names = pointers.readable_names(folder)
    if manifest.METADATA in names or (manifest.NAME in names and not _partial_manifest(folder)):
        return False
    return all(map(_is_marked, _files_by_save(folder).values()))


def remove_unfinished(folder: StoragePath) -> None:
    """Cancel the saves that are not known to be alive, and delete their files."""
    for partial in _partial_manifest(folder):
        if not partial.is_locked():
            partial.remove()
    _cancel_killed(folder)
    _remove_ended(folder)


def delete(folder: StoragePath) -> None:
    """Delete the checkpoint, and its folder unless other files are there."""
    if folder.is_link():
        folder.remove()
        return
    for name in (manifest.NAME, manifest.METADATA):
        pointers.remove_with_pointer(folder / name)
    _cancel_killed(folder)
    _remove_ended(folder, is_deleted=True)
    folder.remove_if_empty()


def _marker(folder: StoragePath, save: str) -> StoragePath:
    return folder / f".saving_{save}"


@contextlib.contextmanager
def _locked(marker: StoragePath) -> Iterator[None]:
    """Show that a save is alive, where there are locks. A lock ends with its process."""
    with contextlib.ExitStack() as stack:
        if marker.local:
            with contextlib.suppress(OSError):
                local_files.lock(stack.enter_context(open(marker.path, "r+b")))
        yield


def _is_marked(names: list[str]) -> bool:
    """Whether a save's files include a marker or a temporary manifest, which a finished save does not have."""
    return not all(map(manifest.SAVE_FILE.fullmatch, names))


def _partial_manifest(folder: StoragePath) -> list[StoragePath]:
    return partial_copies(folder, re.escape(manifest.NAME))


def _files_by_save(folder: StoragePath) -> dict[str, list[str]]:
    """The names of each save's files, with `.cancelled_ID` last."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_OWN_FILE.fullmatch, reversed(folder.names()))):
        found.setdefault(next(filter(None, match.groups())), []).append(match[0])
    return found


def _cancel_killed(folder: StoragePath) -> None:
    for save, names in _files_by_save(folder).items():
        if _marker(folder, save).name in names and not _marker(folder, save).is_locked():
            _cancel(folder, save)


def _cancel(folder: StoragePath, save: str) -> None:
    with contextlib.suppress(OSError), (folder / f".cancelled_{save}").create():  # it may exist, or the disk be full
        pass
    _marker(folder, save).remove()


def _remove_ended(folder: StoragePath, failed: str | None = None, is_deleted: bool = False) -> None:
    """Delete the files of the saves that cannot commit any more, and are known not to be the checkpoint."""
    files = _files_by_save(folder)
    ended = [save for save in files if not _marker(folder, save).kind() and _withdraw_manifest(folder, save, failed)]
    committed = None
    try:
        committed = manifest.read(folder)["save"]
    except IncompleteCheckpointError:
        ended = [save for save in ended if is_deleted or save == failed or _is_marked(files[save])]
    except DamagedCheckpointError:
        ended = [save for save in ended if save == failed]
    for save in ended:
        for name in files[save]:
            if save != committed or name.startswith(".cancelled_"):
                (folder / name).remove()


def _withdraw_manifest(folder: StoragePath, save: str, failed: str | None) -> bool:
    """Make sure that a save which has no marker is not committing at this moment. Returns whether that is certain."""
    temporary = temporary_for(folder / manifest.NAME, save)
    if not temporary.kind():
        return True
    if pointers.readable(folder / manifest.NAME) == temporary.resolved():
        return False  # it is the manifest, behind an earlier release's pointer
    # A rename of a deleted file fails, but a copy that has begun goes on.
    may_be_copied = save != failed and not (folder.local and (folder / manifest.NAME).can_replace())
    with contextlib.suppress(FileNotFoundError):
        if may_be_copied and _age(temporary) < _COMMIT_SECONDS:
            return False
    temporary.remove()
    return True


def _age(file: StoragePath) -> float:
    try:
        return time.time() - file.fs.modified(file.path).timestamp()
    except NotImplementedError:
        return 0


def _publish_metadata(folder: StoragePath) -> None:
    """Give the committed save's metadata the name that torch needs. Fabric's reader looks under both.

    This is skipped while another save has metadata here, since the two might land in the wrong order. That save does
    it when it ends.
    """
    with contextlib.suppress(FileNotFoundError, FileExistsError, DamagedCheckpointError):  # another job is at work
        staged = manifest.staged_metadata(folder, manifest.read(folder)["save"])
        if [name for name in folder.names() if name.startswith(f"{manifest.METADATA}_")] == [staged.name]:
            staged.rename(folder / manifest.METADATA, atomic=False)
