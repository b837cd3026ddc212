"""Writing the single-file checkpoint: a `torch.save` file whose zip comment is a checksum of every byte before it."""

import struct
from typing import Any

import torch

from fabric._checkpoint.format.nesting import check_nesting
from fabric._storage.checksums import Writer
from fabric._storage.paths import StoragePath

MARK = b"fabric crc32 "
COMMENT_LENGTH = len(MARK) + 8


def write(place: StoragePath, tree: Any) -> None:
    """Write the file, replacing any that is there."""
    check_nesting(tree)
    with place.replace() as writer:
        torch.save(tree, _WithoutCommentLength(writer))  # type: ignore[arg-type]
        writer.write(struct.pack("<H", COMMENT_LENGTH))
        writer.write(b"%b%08x" % (MARK, writer.crc32))


class _WithoutCommentLength:
    """Passes on all but the last two bytes: the length of the zip's comment, which torch writes as zero."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._held = writer, b""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if len(view) < 2:
            self._held += view
        else:
            self._writer.write(self._held)
            self._writer.write(view[:-2])
            self._held = bytes(view[-2:])
        return len(view)

    def flush(self) -> None:
        pass
