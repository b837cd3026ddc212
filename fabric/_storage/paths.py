"""Paths and URLs, and writing a file atomically: it is either complete or absent.

A file is written under a temporary name, and gets its own by a rename, or on GCS by the store's copy. An upload to S3
is one step too. Other storage, such as Azure or a mounted bucket, is *write-once*: a file there is never overwritten.
"""

import contextlib
import errno
import fcntl
import os
import posixpath
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import fsspec
from typing_extensions import override

from fabric._storage import local_files
from fabric._storage.checksums import Writer
from fabric.errors import CheckpointError, CheckpointIOError, ConfigError, DamagedCheckpointError, FabricError

if TYPE_CHECKING:
    from fabric._storage.remote_files import RemoteFile

_TEMPORARY = re.compile(r"\.(.+)\.\w{8}\.fabric-tmp")


@dataclass(frozen=True, repr=False)
class StoragePath:
    """A file or folder on some file system. `str` gives its path or URL without secrets, for messages."""

    _fs: Any
    path: str
    local: bool
    _process: int = field(default_factory=os.getpid, compare=False)

    @classmethod
    def of(cls, path: Any) -> "StoragePath":
        """From a path, which may begin with `~`, or an fsspec URL."""
        if not isinstance(path, str | os.PathLike) or not str(path):
            shown = "''" if isinstance(path, str) else f"a {type(path).__name__}"
            raise ConfigError(f"Expected a path or URL, but got {shown}. The path comes first, then the state.")
        text = str(path) if "://" in str(path) else os.fsdecode(path)
        if ":/" in text:
            from fabric._storage.remote_files import open_url

            if remote := open_url(text):
                return cls(*remote, local=False)
        return cls(fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(text.removeprefix("file://"))), True)

    @property
    def fs(self) -> Any:
        """The fsspec file system. A client of an object store does not survive a fork, so a child gets a new one."""
        if self._process == os.getpid():
            return self._fs
        return type(self._fs)(*self._fs.storage_args, **self._fs.storage_options)  # fsspec keeps one for each process

    @property
    def _remote(self) -> "RemoteFile":
        from fabric._storage.remote_files import RemoteFile

        return RemoteFile(self.fs, self.path)

    @property
    def url(self) -> str:
        """What `of` turns into this path again. It may hold secrets."""
        return self.path if self.local else self.fs.unstrip_protocol(self.path)

    @override
    def __repr__(self) -> str:
        return self.path if self.local else self._remote.shown()

    def __truediv__(self, name: str) -> "StoragePath":
        path, query = self._path_and_query()
        return StoragePath(self.fs, posixpath.join(path, name) + query, self.local)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self._path_and_query()[0])

    @property
    def parent(self) -> "StoragePath":
        """The folder that holds it."""
        path, query = self._path_and_query()
        return StoragePath(self.fs, posixpath.dirname(path) + query, self.local)

    def _path_and_query(self) -> tuple[str, str]:
        """Only on the web does `?` end a path."""
        path, mark, query = self.path.partition("?")
        return (path, mark + query) if path.startswith(("http://", "https://")) else (self.path, "")

    def resolved(self) -> "StoragePath":
        """The path with its symbolic links followed."""
        return StoragePath(self.fs, os.path.realpath(self.path), True) if self.local else self

    # Reading

    def kind(self) -> str | None:
        """`"file"`, `"directory"`, `"other"` (a device, a pipe or a cycle of links), or None if nothing is there."""
        return local_files.kind(self.path) if self.local else self._remote.kind()

    def is_link(self) -> bool:
        """Whether it is a symbolic link."""
        return self.local and os.path.islink(self.path)

    def names(self) -> list[str]:
        """What a folder holds, or nothing if there is none."""
        if self.kind() != "directory":
            return []
        try:
            paths = os.listdir(self.path) if self.local else self.fs.ls(self.path, detail=False)
        except FileNotFoundError:  # another job has just deleted it
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def size(self) -> int:
        """The number of bytes in a file."""
        return os.stat(self.path).st_size if self.local else self.fs.size(self.path)

    def check_size(self, limit: int | None) -> None:
        """Raise unless this is a regular file, of at most so many bytes. Call it before a file is parsed in memory."""
        self._check_regular()
        if limit is not None and (size := self.size() or 0) > limit:  # a web server need not tell the size
            raise damaged(self, f"it has {size:,} bytes, and the limit for such a file is {limit:,}")

    def _check_regular(self) -> None:
        """A pipe or a device could keep its reader waiting for ever."""
        if self.local and self.kind() not in (None, "file"):
            raise damaged(self, "it is not a regular file, but a folder, a pipe, a device or a cycle of links")

    def open(self, buffering: int = -1) -> IO[bytes]:
        """Open a regular file for reading."""
        self._check_regular()
        return open(self.path, "rb", buffering) if self.local else self.fs.open(self.path, "rb")

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """All of a small file, or part of any."""
        if not self.local:
            return self._remote.read(start, length)
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if length is None else length)

    # Writing

    def make_folder(self, exist_ok: bool = True) -> None:
        """Make a folder and those above it, if the storage has folders."""
        if self.local or self._remote.needs_making(exist_ok):
            self.fs.makedirs(self.path, exist_ok=exist_ok)

    @contextlib.contextmanager
    def create(self, like: "StoragePath | None" = None) -> Iterator[Writer]:
        """Write a new file, all the way to the disk. If that fails, nothing of it is left.

        It gets the mode and the group of the file `like`, if there is one.
        """
        if not self.local and self._remote.is_on_s3():
            with self._remote.upload_to_s3() as writer:
                yield writer
            return
        self.parent.make_folder()
        like_path = like.path if like else None
        file = local_files.open_new(self.path, like_path) if self.local else self.fs.open(self.path, "wb")
        try:
            with file:
                with Writer(file) as writer:
                    yield writer
                if self.local:
                    local_files.sync(file)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove()
            raise

    @contextlib.contextmanager
    def replace(self, atomic: bool = True) -> Iterator[Writer]:
        """Write a file that gets this name only when it is complete, and has the mode of the one that it replaces.

        If write-once storage has an old file, the new one gets another name, and then there is an error. With
        `atomic=False` the old one is deleted instead.
        """
        target = self.resolved()
        clear_temporaries(target.parent, re.escape(target.name))
        exists = target.kind() is not None
        if exists and atomic and not target.can_replace():
            instead = target.parent / f"{target.name}.{secrets.token_hex(4)}"
            with instead.replace() as writer:
                yield writer
            raise not_replaced(self, instead)
        if not self.local and (target._remote.is_on_s3() or not (exists or target.can_replace())):
            with target.create() as writer:  # an upload appears when it is complete, and a copy would be a second one
                yield writer
            target._remove_pointer()
            return
        temporary = temporary_for(target)
        with temporary.create(like=target) as writer:
            yield writer
        temporary.rename(target, atomic)

    def rename(self, target: "StoragePath", atomic: bool = True) -> None:
        """Put this file in the target's place, so that a reader gets all of the old one or all of the new one.

        Write-once storage gets a copy. An old target there is an error, or with `atomic=False` is deleted first.
        """
        source = self.path
        if not (local_files.try_rename(source, target.path) if self.local else target._remote.try_move_from(source)):
            with self.open() as data:
                if not atomic:
                    target.remove()
                elif target.kind():
                    raise FileExistsError(errno.EEXIST, "it exists, and this storage cannot replace a file in one step")
                with target.create() as writer:
                    shutil.copyfileobj(data, writer)
            self.remove()
        if self.local:
            local_files.sync_folder(target.parent.path)
        target._remove_pointer()

    def can_replace(self) -> bool:
        """Whether a file of this name can be replaced in one step. A mount looks like a disk, so there it is tried."""
        if not self.local:
            return self._remote.can_replace()
        first, second = temporary_for(self), temporary_for(self)
        open(first.path, "xb").close()
        try:
            return local_files.try_rename(first.path, second.path)
        except FileNotFoundError:  # another job has cleared it away. `rename` still refuses what it must
            return True
        finally:
            first.remove()
            second.remove()

    def remove(self) -> None:
        """Delete a file, or a folder and all in it."""
        with contextlib.suppress(FileNotFoundError):
            if self.local:
                (os.remove if self.is_link() or not os.path.isdir(self.path) else shutil.rmtree)(self.path)
            else:
                self._remote.remove_files()
                self.remove_if_empty()

    def remove_if_empty(self) -> None:
        """Delete a folder, but never a file that someone has put there meanwhile."""
        if self.kind() == "directory" and not self.names() and (self.local or not self._remote.is_bucket()):
            with contextlib.suppress(OSError):
                self.fs.rmdir(self.path)

    def is_locked(self) -> bool:
        """Whether a process that is alive is known to be using this file. `create` locks what it writes."""
        if not self.local:
            return False
        try:
            with self.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (OSError, DamagedCheckpointError) as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def pointer(self) -> "StoragePath":
        """Where a killed save of an earlier release may have left the name of this file's copy. See `pointers.py`."""
        return self.parent / f".{self.name}.fabric-copy"

    def _remove_pointer(self) -> None:
        """Delete the pointer and the copy that it names, once this file is complete."""
        if self.pointer.kind():
            self.pointer.remove()
            clear_temporaries(self.parent, re.escape(self.name))


def temporary_for(target: StoragePath, token: str | None = None) -> StoragePath:
    """A name beside `target` under which to write it. `token` is eight hex digits, by default new ones."""
    return target.parent / f".{target.name}.{token or secrets.token_hex(4)}.fabric-tmp"


def temporaries(folder: StoragePath, pattern: str) -> list[tuple[StoragePath, StoragePath]]:
    """The temporary files of the names that match, each with its target."""
    matches = filter(None, map(_TEMPORARY.fullmatch, folder.names()))
    return [(folder / match[0], folder / match[1]) for match in matches if re.fullmatch(pattern, match[1])]


def partial_copies(folder: StoragePath, pattern: str) -> list[StoragePath]:
    """The files, of the names that match, that a `rename` on write-once storage has begun and not finished."""
    found = []
    for temporary, target in temporaries(folder, pattern):
        with contextlib.suppress(FileNotFoundError):  # another job has finished its copy
            if target.kind() == "file" and (size := target.size()) < temporary.size() and not target.pointer.kind():
                start = max(0, size - 4096)
                if target.read(start) == temporary.read(start, size - start) and not target.can_replace():
                    found.append(target)
    return found


def clear_temporaries(folder: StoragePath, pattern: str) -> None:
    """Delete what killed saves have left of the files whose names match. Other jobs may be saving, even those files."""
    for target in partial_copies(folder, pattern):
        if not target.is_locked():
            target.remove()
    for temporary, target in temporaries(folder, pattern):
        if not temporary.is_locked() and not target.pointer.kind():
            temporary.remove()


def damaged(place: StoragePath, cause: str) -> DamagedCheckpointError:
    """The error for a file whose bytes are not those that were written."""
    return DamagedCheckpointError(f"{place} is damaged: {cause}. Use another copy, or an earlier checkpoint.")


def not_replaced(place: StoragePath, instead: StoragePath) -> CheckpointError:
    """The error for a save that has found its name taken on write-once storage, and has used another."""
    return CheckpointError(
        f"{place} exists, and this storage cannot replace it in one step, so a kill could lose both. This state is in "
        f"{instead}, which fabric.load() reads. Give each save a new name, as fabric.checkpoint() does for a new step."
    )


@contextlib.contextmanager
def wrap_errors(done: str, place: StoragePath | str) -> Iterator[None]:
    """Turn an error of the file system, torch or pickle into a CheckpointError: "PLACE could not be DONE"."""
    with contextlib.ExitStack() as stack:
        if "://" in (url := place.url if isinstance(place, StoragePath) else place):
            from fabric._storage.url_secrets import errors_without_secrets

            stack.enter_context(errors_without_secrets(url))
        try:
            yield
        except (FabricError, Warning):
            raise
        except OSError as error:
            named = CheckpointIOError(f"{place} could not be {done}: {error}")
            named.errno = error.errno
            raise named from None
        except Exception as error:
            raise CheckpointError(f"{place} could not be {done}: {type(error).__name__}: {error}") from error
