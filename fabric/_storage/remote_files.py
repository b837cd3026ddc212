"""The calls of fsspec behind a URL, where they differ from those for a local file."""

import contextlib
import glob
import re
from dataclasses import dataclass
from typing import Any

import fsspec

from fabric._storage.url_secrets import errors_without_secrets, hide_secrets
from fabric.errors import ConfigError

_COPIES_IN_ONE_STEP = frozenset({"s3", "gs", "memory"})


def open_url(text: str) -> tuple[Any, str] | None:
    """The file system of a URL, and the path in it. None for a local path that merely has `:/` in it."""
    with errors_without_secrets():
        if (scheme := re.match(r"(\w+):/(?!/)", text)) and scheme[1] in fsspec.available_protocols():
            raise ConfigError(f"{text!r} is a URL that has lost a slash, as pathlib makes it. Pass it as a str.")
        if "://" not in text or text.startswith("file://"):
            return None
        try:
            fs, path = fsspec.core.url_to_fs(text)
        except (ValueError, ImportError) as error:
            raise ConfigError(f"fsspec cannot open {text!r}: {error}") from None
        return fs, path.rstrip("/")


@dataclass(frozen=True)
class RemoteFile:
    """A file or folder on an fsspec file system. `StoragePath` documents the methods that it has too."""

    fs: Any
    path: str

    def shown(self) -> str:
        """Its URL without secrets."""
        return hide_secrets(self.fs.unstrip_protocol(self.path))

    def kind(self) -> str | None:
        self.fs.invalidate_cache()  # another rank may have written since this one last looked
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def read(self, start: int, length: int | None) -> bytes:
        """This takes one request, where an open file would read far ahead."""
        if start == 0 and self.fs.size(self.path) == 0:  # S3 refuses any range of an empty file
            return b""
        return self.fs.cat_file(self.path, start=start, end=None if length is None else start + length)

    def remove_files(self) -> None:
        """Delete this file, or those in this folder. fsspec's `rm` takes a pattern, and a path may hold * or [."""
        for path in [self.path] if self.kind() in ("file", "other") else self.fs.find(self.path):
            self.fs.rm_file(path)

    def can_replace(self) -> bool:
        return self._has_atomic_copy() or self._mv_is_a_rename()

    def try_move_from(self, source: str) -> bool:
        """Move the file `source` here if the storage can do that in one step, and return whether it has."""
        if self._has_atomic_copy():
            self.fs.cp_file(source, self.path)
            with contextlib.suppress(FileNotFoundError):  # another job has cleared it away
                self.fs.rm_file(source)
        elif self._mv_is_a_rename():
            self.fs.mv(source, self.path)
        else:
            return False
        return True

    def _has_atomic_copy(self) -> bool:
        protocols = self.fs.protocol
        return not _COPIES_IN_ONE_STEP.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    def _mv_is_a_rename(self) -> bool:
        """Whether the file system's `mv` to this path is a rename, as over SFTP.

        fsspec's default `mv`, and that of an object store, is a copy that may not have ended when it returns. One that
        can copy may also take a path with * or [ for a pattern.
        """
        kind = type(self.fs)
        if kind.async_impl or kind.mv is fsspec.AbstractFileSystem.mv:
            return False
        return not glob.has_magic(self.path) or kind.cp_file is fsspec.AbstractFileSystem.cp_file
