"""Writing an object through s3fs. It appears in one step when its upload completes, so it needs no temporary name."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fabric._storage.checksums import Writer

_PARTS_BEFORE_GROWTH = 2000  # parts that then grow with the file reach 5 TB within S3's limit of 10,000


@contextlib.contextmanager
def upload(fs: Any, path: str) -> Iterator[Writer]:
    """Write an object. If that fails, any earlier one of its name stays as it is."""
    file = fs.open(path, "wb")
    try:
        with Writer(_GrowingParts(file)) as writer:  # type: ignore[arg-type]
            yield writer
        file.close()
    except BaseException:
        file.closed = True  # or its finalizer would complete the upload
        with contextlib.suppress(Exception):
            file.discard()
        raise


class _GrowingParts:
    """Passes writes on to a file of s3fs, whose parts of 50 MiB would run out at 524 GB."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: Any) -> None:
        file = self._file
        if not getattr(file.fs, "fixed_upload_size", False):  # a setting for stores that need equal parts
            file.blocksize = max(file.blocksize, file.tell() // _PARTS_BEFORE_GROWTH)
        file.write(data)
