"""CRC-32 checksums of files, made while they are written or read."""

import zlib
from typing import IO, Any

_BLOCK = 2**20


class Writer:
    """Counts and checksums what passes through it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = self.crc32 = 0
        self.error: Exception | None = None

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


def checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32 of the next `size` bytes."""
    crc32 = 0
    while size > 0 and (block := file.read(min(_BLOCK, size))):
        crc32, size = zlib.crc32(block, crc32), size - len(block)
    return crc32
