"""What the loggers that write files share: a numbered folder that all ranks agree on.

Rank 0 claims `version_N` by creating the folder, and broadcasts N when the job starts. A rank that asks for the folder
earlier, and cannot reach rank 0 yet, has to guess. It is warned at the start if its guess was wrong.
"""

import contextlib
import os
import re
from abc import abstractmethod
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from typing_extensions import override

from fabric._core.process import exit_hooks, thread_shutdown
from fabric._core.process.log import logger
from fabric._launch.detect.cluster import LAUNCH, detect
from fabric._storage.paths import StoragePath
from fabric._storage.url_secrets import errors_without_secrets
from fabric.loggers._builtin import BuiltinLogger, expand, expand_variables


class FolderLogger(BuiltinLogger):
    """Writes under `root_dir/name/version_N`."""

    def __init__(self, root_dir: str | os.PathLike[str], name: str | None, version: int | str | None, prefix: str):
        self.root_dir = expand(root_dir)
        self.name = name or ""
        self._version = version
        self._prefix = prefix
        self._guessed_version: int | None = None
        self._versions_dir = os.path.join(self.root_dir, expand_variables(self.name))
        with errors_without_secrets(self._versions_dir):
            fs, self._base = fsspec.url_to_fs(self._versions_dir)
        self._folder = StoragePath(fs, self._base, isinstance(fs, LocalFileSystem))
        self._open_writer: Any = None
        self._writer_pid: int | None = None

    @property
    def _fs(self) -> Any:
        return self._folder.fs  # which is made anew after a fork

    @property
    @override
    def version(self) -> int | str:
        """The version that was given, or else the first unused number."""
        if self._version is None and not self._is_writer and self._log_queue:
            self._log_queue.start_early()
        if self._version is not None:
            return self._version
        with errors_without_secrets(self._versions_dir):
            return self._choose_version()

    def _choose_version(self) -> int:
        number = self._first_unused_version()
        if not self._is_writer:
            cluster = detect()
            if number > 0 and cluster is not None and cluster.launcher == LAUNCH:
                number -= 1  # launch() started this rank after rank 0 had run this line, and made its folder
            self._guessed_version = number
            return number
        while self._version is None:
            try:
                (self._folder / f"version_{number}").make_folder(exist_ok=False)
                self._version = number
            except FileExistsError:  # another job was quicker
                number += 1
        return number

    def _first_unused_version(self) -> int:
        paths = self._fs.ls(self._base, detail=False) if self._fs.exists(self._base) else []
        matches = [re.search(r"/version_(\d+)/?$", path) for path in paths]
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    @property
    @override
    def log_dir(self) -> str:
        """The folder of this run."""
        return os.path.join(self._versions_dir, expand_variables(self._version_folder()))

    @override
    def save(self) -> None:
        self._deliver_queued()
        if self._is_open:
            with errors_without_secrets(self._versions_dir):
                self._open_writer.flush()

    @abstractmethod
    def _open(self, folder: str) -> Any:
        """Make the writer, which has `flush`."""

    def _version_folder(self) -> str:
        version = self.version
        return version if isinstance(version, str) else f"version_{version}"

    @override
    def _set_version(self, version: int | str) -> None:
        if self._version is None and self._guessed_version not in (None, version):
            logger.info(
                "a rank asked for the logger's folder before the ranks had met, and got version %s, but the run has "
                "version %s. To get that on all ranks, ask after fabric.launch(), or give the logger a version.",
                self._guessed_version,
                version,
            )
        self._version = version

    @property
    def _is_open(self) -> bool:
        return self._writer_pid == os.getpid()  # a forked rank must leave its parent's writer alone

    @property
    def _writer(self) -> Any:
        if not self._is_open:
            folder = f"{self._base}/{expand_variables(self._version_folder())}"
            with errors_without_secrets(self._versions_dir):
                StoragePath(self._fs, folder, self._folder.local).make_folder()
                self._open_writer = self._open(folder)
            self._writer_pid = os.getpid()
            exit_hooks.at_end(self.save)
            if not self._folder.local:
                thread_shutdown.before_thread_pools_end(self._try_to_save)
        return self._open_writer

    def _try_to_save(self) -> None:
        with contextlib.suppress(Exception):  # the exit handler tries again, and reports the error
            self.save()

    @override
    def __getstate__(self) -> dict[str, Any]:
        self.save()
        return {**vars(self), "_open_writer": None, "_writer_pid": None, "_log_queue": None}
