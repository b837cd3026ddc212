"""The system calls behind local files. A bucket that is mounted as a folder lacks most of them."""

import contextlib
import errno
import fcntl
import os
import stat
from typing import IO

_UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL})
_NO_RENAME = _UNSUPPORTED | {errno.EPERM, errno.EXDEV}


def kind(path: str) -> str | None:
    """See `StoragePath.kind`."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return "other"
    return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else "other"


def open_new(path: str, like: str | None) -> IO[bytes]:
    """Create and lock a file, with the mode and the group of the file `like` if that exists."""
    old = None
    with contextlib.suppress(FileNotFoundError):
        old = os.stat(like) if like else None
    # Until it has the old file's group and mode, no one else may open it.
    file = open(path, "xb", opener=lambda _, flags: os.open(path, flags, 0o600 if old else 0o666))  # noqa: SIM115
    lock(file)
    if old:
        with contextlib.suppress(OSError):  # this user may not be in that group
            os.fchown(file.fileno(), -1, old.st_gid)
        with contextlib.suppress(OSError):
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
    return file


def lock(file: IO[bytes]) -> None:
    """Show that a file is in use until it is closed, if its file system has locks."""
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def try_rename(source: str, target: str) -> bool:
    """Rename a file. Returns False if its file system has no rename."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def sync(file: IO[bytes]) -> None:
    """Wait until a file's contents are on the disk."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Wait until the names in a folder are on the disk, if its file system can tell."""
    with contextlib.suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
