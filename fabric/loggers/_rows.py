"""What the CSV and JSON loggers share: rows are buffered, and then added to a file that keeps its history."""

import contextlib
import errno
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric._storage.paths import StoragePath
from fabric.loggers._folder import FolderLogger
from fabric.loggers._values import flatten, flatten_metrics

_MAX_SECONDS_BETWEEN_FLUSHES = 30  # a slow run that is killed should lose little
_NO_APPEND = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class RowFile:
    """A file of rows, and those that are yet to be written."""

    def __init__(self, fs: Any, path: str) -> None:
        self.fs, self.path = fs, path
        self.rows: list[Any] = []
        self.flushed_at = time.monotonic()

    def add(self, row: dict[str, Any]) -> None:
        """Turn a row into text now, so that a value that has none fails its own call and not every later write."""
        self.rows.append(to_json(row))

    def flush(self) -> None:
        """Write the rows. If that fails they are kept."""
        if self.rows:
            self.write(self.rows)
        self.rows, self.flushed_at = [], time.monotonic()

    def write(self, rows: list[Any]) -> None:
        """Add one JSON object a line."""
        text = "".join(row + "\n" for row in rows)
        size = self.size()  # Azure takes no offset from the end
        if size and self.fs.cat_file(self.path, start=size - 1, end=size) != b"\n":  # a run was killed in mid-line
            text = "\n" + text
        self.append(text)

    def size(self) -> int:
        """In bytes, and 0 if there is no file."""
        self.fs.invalidate_cache()
        return self.fs.size(self.path) if self.fs.exists(self.path) else 0

    def append(self, text: str) -> None:
        """Add text at the end. If that fails, none of it stays, since it will be written again."""
        if isinstance(self.fs, LocalFileSystem):
            try:
                _append_to_local_file(self.path, text.encode())
                return
            except OSError as error:
                if error.errno not in _NO_APPEND:
                    raise
        # Some object stores take "append" to mean "overwrite", and a mounted bucket refuses it.
        self._overwrite((self.fs.cat_file(self.path) if self.size() else b"") + text.encode())

    def replace(self, text: str) -> None:
        """Replace the file's contents atomically."""
        self._overwrite(text.encode())

    def _overwrite(self, data: bytes) -> None:
        if self.fs.async_impl:  # an object store, where an upload replaces an object in one step
            self.fs.pipe_file(self.path, data)
            return
        with StoragePath(self.fs, self.path, isinstance(self.fs, LocalFileSystem)).replace(atomic=False) as writer:
            writer.write(data)


def _append_to_local_file(path: str, data: bytes) -> None:
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise


class RowLogger(FolderLogger):
    """One row for each call of `log_metrics`."""

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(root_dir, name, version, prefix)
        self._flush_every = whole_number("flush_logs_every_n_steps", flush_logs_every_n_steps)
        self._calls = 0

    @property
    def experiment(self) -> "RowLogger":
        """The logger itself, since no other library stands behind it."""
        return self

    @override
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Add a row. Without a step, here or among the metrics, the calls are counted."""
        if self._is_writer:
            file: RowFile = self._writer
            row = {"step": self._calls} | self._prefixed(metrics)
            if step is not None:
                row |= flatten_metrics({"step": step})
            file.add(row)
            self._calls += 1
            if len(file.rows) >= self._flush_every or time.monotonic() - file.flushed_at > _MAX_SECONDS_BETWEEN_FLUSHES:
                file.flush()

    @override
    def log_hyperparams(self, params: Any) -> None:
        """Add a dict, a `Namespace` or a dataclass to `hparams.json`."""
        if self._is_writer:
            file = RowFile(self._fs, f"{os.path.dirname(self._writer.path)}/hparams.json")
            earlier = json.loads(self._fs.cat_file(file.path)) if file.size() else {}
            file.replace(to_json(earlier | flatten(params), indent=2) + "\n")


def to_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Strict JSON. A value that JSON cannot hold, such as NaN or a path, becomes a string."""

    def serializable(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: serializable(inner) for key, inner in flatten(value).items()}
        if isinstance(value, Sequence) and not isinstance(value, str):
            return [serializable(inner) for inner in value]
        if isinstance(value, float) and not math.isfinite(value):
            return json.dumps(value)  # "NaN", "Infinity" or "-Infinity", which float() and JavaScript both read
        return value

    return json.dumps(serializable(values), indent=indent, default=str, allow_nan=False)
