"""Reading a file whose save an earlier release did not finish.

Those releases did overwrite on write-once storage. One that was killed during its copy to NAME left a *pointer*,
`.NAME.fabric-copy`, which holds the name of the complete temporary file.
"""

import errno
import os
import re

from fabric._storage.paths import StoragePath


def readable(place: StoragePath) -> StoragePath:
    """Where to read a file: at this path, unless there is a pointer."""
    target = place.resolved()
    if not _has_pointer(target):
        return place
    name = os.fsdecode(target.pointer.read(0, 1024))
    is_its_copy = re.fullmatch(rf"\.{re.escape(target.name)}\.\w{{8}}\.fabric-tmp", name)
    return target.parent / name if is_its_copy and (target.parent / name).kind() == "file" else place


def readable_names(folder: StoragePath) -> list[str]:
    """What a folder holds, with the files that exist only behind a pointer."""
    names = folder.names()
    targets = [folder / match[1] for name in names if (match := re.fullmatch(r"\.(.+)\.fabric-copy", name))]
    return sorted({*names, *(target.name for target in targets if readable(target) != target)})


def remove_with_pointer(place: StoragePath) -> None:
    """Delete a file, and what a pointer has kept in its stead."""
    place.remove()
    if _has_pointer(place):
        source = readable(place)
        place.pointer.remove()
        source.remove()


def _has_pointer(place: StoragePath) -> bool:
    try:
        return not place.path.startswith(("http://", "https://")) and place.pointer.kind() == "file"
    except OSError as error:  # S3 forbids asking for a missing key to a client that may read but not list
        if not isinstance(error, PermissionError) and error.errno != errno.ENAMETOOLONG:
            raise
        return False
