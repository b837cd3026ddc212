"""Metrics as a CSV file. Someone may have edited the file in a spreadsheet since the last write."""

import csv
import functools
import io
from collections.abc import Iterable
from numbers import Number
from typing import Any

from typing_extensions import override

from fabric._core.process.callsite import warn
from fabric.loggers._rows import RowFile, RowLogger


class CSVLogger(RowLogger):
    """Writes `metrics.csv` in `root_dir/name/version_N`. An earlier file is continued, and new columns are merged.

    Args:
        root_dir: A path or an fsspec URL.
        name: The experiment's folder. None or `""` for none.
        version: A number, or a folder's name. By default the first unused number: give one to continue a log.
        prefix: Put before each metric's name, with a `-`.
        flush_logs_every_n_steps: How many rows may wait before they are written.

    Example:
        `Fabric(loggers=CSVLogger("logs"))`
    """

    @override
    def _open(self, folder: str) -> RowFile:
        return _CSVFile(self._fs, f"{folder}/metrics.csv")


class _CSVFile(RowFile):
    _columns: list[str]
    _size_after_write = -1
    """The file's size after the last write. Any other size means that someone else has written."""

    @override
    def add(self, row: dict[str, Any]) -> None:
        cells = [value if type(value) in (float, int) else _cell(value) for value in row.values()]
        self.rows.append(dict(zip(_column_names(tuple(row)), cells, strict=True)))

    @override
    def write(self, rows: list[dict[str, Any]]) -> None:
        names = set().union(*rows)
        if self.size() == self._size_after_write and names.issubset(self._columns):
            self.append(_to_csv([row.get(name, "") for name in self._columns] for row in rows))
        else:
            header, *earlier = self._read_existing()
            columns = [*header, *sorted(names.difference(header))]
            padded = [row + [""] * (len(columns) - len(row)) for row in earlier]
            new_rows = [[row.get(name, "") for name in columns] for row in rows]
            self.replace(_to_csv([columns, *padded, *new_rows]))
            self._columns = columns
        self._size_after_write = self.size()

    def _read_existing(self) -> list[list[str]]:
        """The header and rows of the file. If it cannot be parsed, switch to a new file beside it."""
        while True:
            try:
                return _parse(self.fs.cat_file(self.path)) if self.size() else [[]]
            except (ValueError, csv.Error) as cause:
                new_path = self.path.removesuffix(".csv") + ".continued.csv"
                warn(
                    f"{self.path} cannot be continued: {cause}. It is left as it is, and new rows go to {new_path}. "
                    "To have it continued, save it as UTF-8 with commas, with the column names in its first line."
                )
                self.path = new_path


def _parse(data: bytes) -> list[list[str]]:
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), strict=True)
    header, *earlier = [row for row in rows if "".join(row).strip()] or [["step"]]
    names = [_escape_formula(name.strip()) for name in header]
    if "step" not in names:
        raise ValueError(f"its first line, {','.join(header)[:60]!r}, has no column 'step' between commas")
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"it has the column {duplicates[0]!r} twice")
    if too_long := [row for row in earlier if len(row) > len(names)]:
        raise ValueError(f"the row {','.join(too_long[0])[:60]!r} has more cells than there are columns")
    return [names, *earlier]


@functools.lru_cache(64)
def _column_names(names: tuple[str, ...]) -> list[str]:
    return [_escape_formula(_printable(name).strip()) for name in names]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, Number) else _escape_formula(_printable(str(value)))


def _printable(text: str) -> str:
    """Escape what a CSV file cannot hold: the bytes of a file name that is not UTF-8, and the null character."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _escape_formula(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _to_csv(rows: Iterable[list[Any]]) -> str:
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    return out.getvalue()
