"""Verifying and reading one file: a checkpoint of fabric's, any other file of `torch.save`, or a safetensors file."""

import os
import pickle
import re
import struct
import zipfile
from typing import IO, Any

import torch

from fabric._checkpoint.format import safe_values, safetensors_file
from fabric._checkpoint.format.lazy_tensor import read_all
from fabric._checkpoint.format.nesting import check_nesting
from fabric._checkpoint.format.single_file_writer import COMMENT_LENGTH, MARK
from fabric._checkpoint.format.verifying import checksum
from fabric._storage.paths import StoragePath, damaged
from fabric.errors import CheckpointError, DamagedCheckpointError

_END_RECORD = b"PK\x05\x06"  # 22 bytes long, of which the last two are the comment's length


def has_checksum(place: StoragePath) -> bool:
    """Whether fabric wrote this file. Either the comment or its length will do, in case the other is damaged."""
    if place.kind() != "file":
        return False
    tail = ending(place)
    declared = tail[tail.rfind(_END_RECORD) + 20 :][:2] if _END_RECORD in tail else b""
    return MARK in tail or declared == struct.pack("<H", COMMENT_LENGTH)


def ending(place: StoragePath) -> bytes:
    """The last bytes of a file, which hold its checksum if fabric wrote it."""
    with place.open() as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 22 - COMMENT_LENGTH))
        return file.read()


def verify(place: StoragePath) -> bool:
    """Raise if the file is damaged. Returns whether it has checksums at all."""
    if (kind := format_of(place)) == "safetensors":
        return safetensors_file.verify(place)
    if kind != "zip":
        return False
    with place.open() as file:
        if not has_checksum(place):
            return _verify_zip(place, file)
        size = file.seek(max(file.seek(0, os.SEEK_END) - COMMENT_LENGTH, 0))
        if b"%b%08x" % (MARK, checksum(place, size)) != file.read():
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
    """The file's contents, on the CPU. With `lazy`, tensors are mapped or left unread, where that is possible."""
    kind = format_of(place)
    if kind == "safetensors":
        stored = safetensors_file.open_tensors(place)
        return stored if lazy else read_all(stored, copy_mapped=False)
    mapped = lazy and place.local and kind == "zip"
    with place.open() as file, safe_values.allowed():
        try:
            saved = torch.load(place.path if mapped else file, "cpu", weights_only=weights_only, mmap=mapped)
        except (OSError, MemoryError, ImportError):
            raise
        except Exception as error:
            raise _explain(place, error, weights_only) from None
    try:
        check_nesting(saved)
    except ValueError as error:
        raise damaged(place, str(error)) from None
    return saved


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
