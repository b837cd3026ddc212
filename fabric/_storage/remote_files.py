"""The calls of fsspec behind a URL, where they differ from those for a local file."""

import contextlib
import glob
import re
from dataclasses import dataclass
from typing import Any

import fsspec

from fabric._storage import s3_uploads
from fabric._storage.checksums import Writer
from fabric._storage.url_secrets import errors_without_secrets, hide_secrets
from fabric.errors import ConfigError

_COPIES_IN_ONE_STEP = frozenset({"s3", "gs", "memory"})
_OBJECT_STORES = frozenset({"s3", "gs", "abfs", "az", "oci", "oss"})
_S3_COPY_PART = 2**29  # s3fs copies one part after another, and its own size would end at 524 GB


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
        if length == 0 or (start == 0 and self.fs.size(self.path) == 0):  # HTTP has no range for no bytes
            return b""
        return self.fs.cat_file(self.path, start=start, end=None if length is None else start + length)

    def needs_making(self, exist_ok: bool) -> bool:
        """Whether to call `makedirs`. An object store has no folders, and there it would try to create the bucket."""
        return not self._is_on_object_store() and not (exist_ok and self.kind())

    def is_bucket(self) -> bool:
        """Whether this is a whole bucket, which `rmdir` would delete."""
        return self._is_on_object_store() and "/" not in self.path.strip("/")

    def is_on_s3(self) -> bool:
        """Whether the file system is s3fs's."""
        return any(kind.__module__ == "s3fs.core" for kind in type(self.fs).__mro__)

    def upload_to_s3(self) -> contextlib.AbstractContextManager[Writer]:
        return s3_uploads.upload(self.fs, self.path)

    def remove_files(self) -> None:
        """Delete this file, or those in this folder. fsspec's `rm` takes a pattern, and a path may hold * or [."""
        for path in [self.path] if self.kind() in ("file", "other") else self.fs.find(self.path):
            self.fs.rm_file(path)

    def can_replace(self) -> bool:
        return self._has_atomic_copy() or self._mv_is_a_rename()

    def try_move_from(self, source: str) -> bool:
        """Move the file `source` here if the storage can do that in one step, and return whether it has."""
        if self._has_atomic_copy():
            self.fs.cp_file(source, self.path, **({"block": _S3_COPY_PART} if self.is_on_s3() else {}))
            with contextlib.suppress(FileNotFoundError):  # another job has cleared it away
                self.fs.rm_file(source)
        elif self._mv_is_a_rename():
            self.fs.mv(source, self.path)
        else:
            return False
        return True

    def _has_atomic_copy(self) -> bool:
        return not _COPIES_IN_ONE_STEP.isdisjoint(_protocols(self.fs))

    def _is_on_object_store(self) -> bool:
        fs = self.fs
        while isinstance(inner := vars(fs).get("fs"), fsspec.AbstractFileSystem):  # as in "simplecache::s3://"
            fs = inner
        return not _OBJECT_STORES.isdisjoint(_protocols(fs))

    def _mv_is_a_rename(self) -> bool:
        """Whether the file system's `mv` to this path is a rename, as over SFTP.

        fsspec's default `mv`, and that of an object store, is a copy that may not have ended when it returns. One that
        can copy may also take a path with * or [ for a pattern.
        """
        kind = type(self.fs)
        if kind.async_impl or kind.mv is fsspec.AbstractFileSystem.mv:
            return False
        return not glob.has_magic(self.path) or kind.cp_file is fsspec.AbstractFileSystem.cp_file


def _protocols(fs: Any) -> list[str]:
    return [fs.protocol] if isinstance(fs.protocol, str) else list(fs.protocol)
