"""A scratch folder that takes whatever the script writes, and lies over the real files when it reads.

So a script can make its output folder, write its settings there and read them again, and no real file changes.
"""

import builtins
import io
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fabric._estimate.patching import around, replace

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READING = ("stat", "lstat", "access", "chdir", "listxattr", "getxattr")
_CHANGING = ("chmod", "chown", "utime", "truncate", "remove", "unlink", "rmdir", "setxattr")
DEVICES = "/dev"
# The originals, for the overlay's own use.
_lstat, _mkdir = os.lstat, os.mkdir


def download_caches() -> list[str]:
    """Where libraries keep the configurations, tokenizers and data that a script fetches.

    `HF_HOME` and `TORCH_HOME` themselves are no caches, since they may be a folder that also holds the user's runs.
    """
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    folders = [os.path.join(os.environ.get("TORCH_HOME", f"{cache}/torch"), "hub")]
    for name in ("hub", "datasets", "modules", "xet"):
        folders.append(os.environ.get(f"HF_{name.upper()}_CACHE") or os.path.join(hugging_face, name))
    # On a cluster, ~/.cache is often a link. A library may use either name.
    return [name(os.path.expanduser(folder)) for folder in folders for name in (os.path.realpath, os.path.abspath)]


@contextmanager
def caches_made() -> Iterator[None]:
    """Landlock can allow only a folder that exists. Those that are made for it, and stay empty, are removed again."""
    folders = {folder for cache in map(Path, download_caches()) for folder in (cache, *cache.parents)}
    missing = sorted(folder for folder in folders if not _exists(folder))
    for folder in missing:
        with suppress(OSError):
            folder.mkdir()
    try:
        yield
    finally:
        for folder in reversed(missing):
            with suppress(OSError):
                folder.rmdir()


class Overlay:
    """Redirects Python's own functions for files."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._root = str(scratch), str(scratch / "files")
        self._caches = download_caches()

    def close_caches(self) -> None:
        """From now on the script holds made-up values, which a later job must not find in a cache."""
        self._caches = []

    def install(self) -> None:
        sys.dont_write_bytecode = True
        os.environ["TMPDIR"] = tempfile.tempdir = self._scratch
        for owner in (builtins, io):
            replace(owner, "open", partial(self._open, owner.open))  # unlike a function, it never becomes a method
        around(shutil, "rmtree", self._change)
        wrappers: dict[str, Any] = dict.fromkeys(_READING, self._read) | dict.fromkeys(_CHANGING, self._change)
        wrappers |= {"open": self._open_descriptor, "mkdir": self._make_folder, "listdir": self._list}
        wrappers |= {"scandir": self._scan, "rename": self._move, "replace": self._move}
        wrappers |= {"symlink": self._link, "link": self._link}
        for name in wrappers.keys() & vars(os).keys():
            self._redirect(name, wrappers[name])
        if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 has bound the originals
            accessor.open = staticmethod(io.open)
            for name in (wrappers.keys() & vars(accessor).keys()) - {"open"}:
                setattr(accessor, name, staticmethod(getattr(os, name)))

    def _redirect(self, name: str, wrapper: Any) -> None:
        original = getattr(os, name)
        setattr(os, name, redirected := partial(wrapper, original))
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(redirected)

    def _copy_of(self, path: Any, options: dict[str, Any]) -> str | None:
        """A path's place in the scratch folder, or None if the script may write the path itself."""
        if not isinstance(path, str | bytes | os.PathLike) or options.get("dir_fd") is not None:
            return None
        whole = os.path.abspath(os.fsdecode(path))
        own = (self._scratch, *self._caches)
        is_device = whole.startswith(f"{DEVICES}/") and not whole.startswith(f"{DEVICES}/shm/")
        return None if is_device or any(f"{whole}/".startswith(f"{top}/") for top in own) else self._root + whole

    def _for_reading(self, path: Any, options: dict[str, Any]) -> Any:
        copy = self._copy_of(path, options)
        is_copied = copy is not None and _exists(copy) and not (_is_folder(copy) and _exists(path))
        return copy if is_copied else path

    def _for_writing(self, path: Any, options: dict[str, Any]) -> Any:
        if (copy := self._copy_of(path, options)) is None:
            return path
        for folder in reversed(Path(copy).parents):
            if not _exists(folder):
                _mkdir(folder)
        return copy

    def _read(self, function: Any, path: Any, *args: Any, **options: Any) -> Any:
        return function(self._for_reading(path, options), *args, **options)

    def _open(self, function: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        place = self._for_reading if set(mode).isdisjoint("wax+") else self._for_writing
        path = place(file, {})
        if "r" in mode and "+" in mode and path is not file and not _exists(path):
            shutil.copyfile(file, path)
        return function(path, mode, *args, **options)

    def _open_descriptor(self, function: Any, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        place = self._for_writing if flags & _WRITE_FLAGS else self._for_reading
        return function(place(path, options), flags, *args, **options)

    def _make_folder(self, function: Any, path: Any, *args: Any, **options: Any) -> None:
        copy = self._for_writing(path, options)
        if copy is path or not _exists(path):  # the script may believe that it has removed the real one
            function(copy, *args, **options)

    def _change(self, function: Any, path: Any, *args: Any, **options: Any) -> None:
        """Change or remove a copy. For a real file nothing happens."""
        copy = self._copy_of(path, options)
        if copy is None or _exists(copy) or not _exists(path):
            function(copy or path, *args, **options)

    def _move(self, function: Any, source: Any, target: Any, **options: Any) -> None:
        copy = self._copy_of(source, {})
        if copy is None or _exists(copy) or not _exists(source):
            function(copy or source, self._for_writing(target, {}), **options)

    def _link(self, function: Any, source: Any, target: Any, *args: Any, **options: Any) -> None:
        """Outside the caches a link is left out, since a write through it would reach a real file."""
        if self._copy_of(target, options) is None:
            function(source, target, *args, **options)

    def _list(self, function: Any, path: Any = ".") -> list[Any]:
        names, copy = function(self._for_reading(path, {})), self._copy_of(path, {})
        return list(dict.fromkeys([*names, *function(copy)])) if copy and _is_folder(copy) else names

    def _scan(self, function: Any, path: Any = ".") -> Any:
        return function(self._for_reading(path, {}))


def _exists(path: Any) -> bool:
    with suppress(OSError):
        return bool(_lstat(path))
    return False


def _is_folder(path: str) -> bool:
    return _exists(f"{path}/.")
