"""CRC-32 checksums of files, made while they are written."""

import zlib
from typing import IO, Any

_BLOCK = 2**20


class Writer:
    """Counts and checksums what passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = self.crc32 = 0
        self.error: Exception | None = None

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.error is not None:
            raise self.error  # torch.save would hide it behind an error about file positions

    def write(self, data: Any) -> int:
        """Write any buffer, without copying it."""
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), _BLOCK):  # in blocks, so that each is summed while it is in the cache
                block = view[start : start + _BLOCK]
                self.crc32 = zlib.crc32(block, self.crc32)
                self.file.write(block)
        except Exception as error:
            self.error = self.error or error
            raise
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        """torch.save asks for this. The file is flushed when it is closed."""
