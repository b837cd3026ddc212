"""Writing the single-file checkpoint: a `torch.save` file whose zip comment is a checksum of every byte before it."""

import struct
from typing import Any

import torch

from fabric._checkpoint.format.nesting import check_nesting
from fabric._storage.checksums import Writer
from fabric._storage.paths import StoragePath

MARK = b"fabric crc32 "
COMMENT_LENGTH = len(MARK) + 8
_MOST_HELD = 2**17


def write(place: StoragePath, tree: Any) -> None:
    """Write the file, replacing any that is there."""
    check_nesting(tree)
    with place.replace() as writer:
        torch.save(tree, file := _HoldingBack(writer))  # type: ignore[arg-type]
        writer.write(file.held[:-2] + struct.pack("<H", COMMENT_LENGTH))
        writer.write(b"%b%08x" % (MARK, writer.crc32))


class _HoldingBack:
    """Joins torch's many small writes, and keeps at least the last two bytes: the length of the zip's comment."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self.held = writer, bytearray()

    def write(self, data: memoryview) -> int:
        if len(data) + len(self.held) < _MOST_HELD or len(data) < 2:
            self.held += data
        else:
            self._writer.write(self.held)
            self._writer.write(data[:-2])
            self.held = bytearray(data[-2:])
        return len(data)

    def flush(self) -> None:
        pass
