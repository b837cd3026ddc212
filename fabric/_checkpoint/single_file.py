"""The full checkpoint: a `torch.save` file whose zip comment holds a checksum of every byte before it."""

import os
import pickle
import re
import struct
import zipfile
import zlib
from typing import IO, Any

import torch

from fabric._checkpoint.storage import Place, Writer, checksum
from fabric.errors import CheckpointError, DamagedCheckpointError

_MARK = b"fabric crc32 "
_COMMENT = len(_MARK) + 8
_END_RECORD = b"PK\x05\x06"  # 22 bytes long, of which the last two are the comment's length


def write(place: Place, tree: Any) -> None:
    """Write the file, replacing any that is there."""
    with place.replace() as writer:
        torch.save(tree, _WithoutLastTwo(writer))  # type: ignore[arg-type]
        writer.write(struct.pack("<H", _COMMENT))
        writer.write(b"%b%08x" % (_MARK, writer.crc32))


class _WithoutLastTwo:
    """Holds back the zip's comment length, which torch writes last, as zero."""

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


def verify(place: Place) -> bool:
    """Raise if the file is damaged. Returns whether it has checksums at all."""
    with place.open() as file:
        if _format(place, file) != "zip":
            return False
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 22 - _COMMENT))
        tail = file.read()
        declared = tail[tail.rfind(_END_RECORD) + 20 :][:2] if _END_RECORD in tail else b""
        if _MARK not in tail and declared != struct.pack("<H", _COMMENT):
            return _verify_zip(place, file)
        file.seek(0)
        if tail[-_COMMENT:] != b"%b%08x" % (_MARK, checksum(file, size - _COMMENT)):
            raise damaged(place, "its checksum does not match its contents")
    return True


def _verify_zip(place: Place, file: IO[bytes]) -> bool:
    """A file of plain `torch.save` has a CRC for each entry, unless they were turned off."""
    try:
        with zipfile.ZipFile(file) as archive:
            if not any(entry.CRC for entry in archive.infolist()):
                return False
            if (entry := archive.testzip()) is not None:
                raise damaged(place, f"the checksum of its entry {entry!r} does not match")
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise damaged(place, f"it is truncated, or its zip directory is broken ({error})") from None
    return True


def _format(place: Place, file: IO[bytes]) -> str:
    start = file.read(64)
    file.seek(0)
    if not start:
        raise damaged(place, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise DamagedCheckpointError(f"{place} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith(b"PK"):
        return "zip"
    if start[8:9] == b"{" and start[7:8] == b"\0":
        return "safetensors"
    if start.startswith(b"\x80"):
        return "pickle"
    what = "a text file" if re.fullmatch(rb"[^\x00-\x08\x0e-\x1f]*", start) else "of another format"
    raise DamagedCheckpointError(f"{place} is not a checkpoint: it is {what}, which begins {start[:24]!r}.")


def read(place: Place, weights_only: bool, lazy: bool) -> Any:
    """The file's contents, on the CPU. With `lazy`, tensors are mapped rather than read, where that is possible."""
    with place.open() as file:
        kind = _format(place, file)
        if kind == "safetensors":
            return _read_safetensors(place, file)
        mapped = lazy and place.local and kind == "zip"
        try:
            return torch.load(place.path if mapped else file, "cpu", weights_only=weights_only, mmap=mapped)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, IndexError, struct.error) as error:
            if needed := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error)):
                raise CheckpointError(
                    f"{place} holds a {needed[1] or needed[2]}, and loading that can run any code. "
                    "If you trust the file, pass weights_only=False."
                ) from None
            raise damaged(
                place, f"torch cannot read it ({str(error).splitlines()[0] if str(error) else 'truncated'})"
            ) from None


def _read_safetensors(place: Place, file: IO[bytes]) -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError(f"{place} is a safetensors file. Run `pip install safetensors` to load it.") from None
    try:
        return safetensors.torch.load_file(place.path) if place.local else safetensors.torch.load(file.read())
    except safetensors.SafetensorError as error:
        raise damaged(place, f"safetensors cannot read it ({error})") from None


def damaged(place: Place, cause: str) -> DamagedCheckpointError:
    """The error for a file whose bytes are not those that were written."""
    return DamagedCheckpointError(f"{place} is damaged: {cause}. Use another copy, or an earlier checkpoint.")
