"""The single-file checkpoint: a `torch.save` file whose zip comment holds a checksum of every byte before it."""

import os
import pickle
import re
import struct
import zipfile
from typing import IO, Any

import torch

from fabric._checkpoint import safe_values
from fabric._checkpoint.storage import StoragePath, Writer, checksum, damaged
from fabric._checkpoint.tensors import read_all
from fabric._core.optional import is_installed
from fabric.errors import CheckpointError, DamagedCheckpointError

_MARK = b"fabric crc32 "
_COMMENT_LENGTH = len(_MARK) + 8
_END_RECORD = b"PK\x05\x06"  # 22 bytes long, of which the last two are the comment's length


def write(place: StoragePath, tree: Any) -> None:
    """Write the file, replacing any that is there."""
    with place.replace() as writer:
        torch.save(tree, _WithoutCommentLength(writer))  # type: ignore[arg-type]
        writer.write(struct.pack("<H", _COMMENT_LENGTH))
        writer.write(b"%b%08x" % (_MARK, writer.crc32))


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


def has_checksum(place: StoragePath) -> bool:
    """Whether `write` made this file. Either the comment or its length will do, in case the other is damaged."""
    if place.kind() != "file":
        return False
    tail = ending(place)
    declared = tail[tail.rfind(_END_RECORD) + 20 :][:2] if _END_RECORD in tail else b""
    return _MARK in tail or declared == struct.pack("<H", _COMMENT_LENGTH)


def ending(place: StoragePath) -> bytes:
    """The last bytes of a file, which hold its checksum if `write` made it."""
    with place.open() as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 22 - _COMMENT_LENGTH))
        return file.read()


def verify(place: StoragePath) -> bool:
    """Raise if the file is damaged. Returns whether it has checksums at all."""
    if format_of(place) != "zip":
        return False
    with place.open() as file:
        if not has_checksum(place):
            return _verify_zip(place, file)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if b"%b%08x" % (_MARK, checksum(file, size - _COMMENT_LENGTH)) != file.read():
            raise damaged(place, "its checksum does not match its contents")
    return True


def _verify_zip(place: StoragePath, file: IO[bytes]) -> bool:
    """A file of plain `torch.save` has a CRC for each entry, unless they were turned off."""
    try:
        with zipfile.ZipFile(file) as archive:
            if not any(entry.CRC for entry in archive.infolist()):
                return False
            wrong = archive.testzip()
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise damaged(place, f"it is truncated, or its zip directory is broken ({error})") from None
    if wrong is not None:
        raise damaged(place, f"the checksum of its entry {wrong!r} does not match")
    return True


def format_of(place: StoragePath) -> str:
    """`"zip"`, `"pickle"` (torch's old form) or `"safetensors"`. Any other file is an error."""
    start = place.read(0, 64)
    if not start:
        raise damaged(place, "it is empty")
    refuse_lfs_pointer(place, start)
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", start):
        return "pickle"
    what = "a text file" if re.fullmatch(rb"[^\x00-\x08\x0e-\x1f]*", start) else "of another format"
    raise DamagedCheckpointError(f"{place} is not a checkpoint: it is {what}, which begins {start[:24]!r}.")


def refuse_lfs_pointer(place: StoragePath, start: bytes) -> None:
    """Raise if a file that begins with these bytes is what `git clone` leaves without Git LFS."""
    if start.startswith(b"version https://git-lfs"):
        raise DamagedCheckpointError(f"{place} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read(place: StoragePath, weights_only: bool, lazy: bool) -> Any:
    """The file's contents, on the CPU. With `lazy`, tensors are mapped rather than read, where that is possible."""
    kind = format_of(place)
    if kind == "safetensors":
        return read_all(_read_safetensors(place), copy_mapped=place.local and not lazy)
    mapped = lazy and place.local and kind == "zip"
    with place.open() as file, safe_values.allowed():
        try:
            return torch.load(place.path if mapped else file, "cpu", weights_only=weights_only, mmap=mapped)
        except (OSError, MemoryError, ImportError):
            raise
        except Exception as error:
            raise _explain(place, error, weights_only) from None


def _explain(place: StoragePath, error: Exception, weights_only: bool) -> CheckpointError:
    """Why `torch.load` failed. `resume` passes over damage, so an intact file or an unknown class must not be that."""
    intact, text = verify(place), str(error)
    refused = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", text)
    if weights_only and (refused or (intact and isinstance(error, pickle.UnpicklingError))):
        what = (refused[1] or refused[2]) if refused else "pickle"
        return CheckpointError(
            f"{place} holds a {what}, and loading that can run any code. "
            "If you trust the file, pass weights_only=False (to a command, --no-weights-only)."
        )
    cause = f"torch cannot read it ({text.splitlines()[0] if text else 'it is truncated'})"
    if intact:
        return CheckpointError(f"{place} is intact, but {cause}.")
    if isinstance(error, AttributeError):  # pickle's error for a class that its module no longer has
        return CheckpointError(f"{place} needs a class that this program lacks: {cause}.")
    return damaged(place, cause)


def safetensors_for(place: StoragePath) -> Any:
    """The safetensors package, which is optional."""
    if not is_installed("safetensors"):
        raise CheckpointError(f"{place} is a safetensors file. Run `pip install safetensors` first.")
    import safetensors.torch

    return safetensors


def _read_safetensors(place: StoragePath) -> Any:
    safetensors = safetensors_for(place)
    try:
        return safetensors.torch.load_file(place.path) if place.local else safetensors.torch.load(place.read())
    except safetensors.SafetensorError as error:
        raise damaged(place, f"safetensors cannot read it ({error})") from None
