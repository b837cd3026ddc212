"""Keeping the user's work when a call that was given no path has to raise."""

import os
import secrets
import tempfile
from typing import Any

from fabric._checkpoint.format import single_file_writer
from fabric._storage.paths import StoragePath


def rescue(what: str, value: Any) -> str:
    """Write `value` to a new file, in the working folder if possible. Returns a sentence that says where `what` is."""
    name = f"fabric-rescued-{secrets.token_hex(4)}.pt"
    for folder in (os.curdir, tempfile.gettempdir()):
        try:
            place = StoragePath.of(os.path.abspath(folder)) / name
            single_file_writer.write(place, value)
            return f"{what} can be read from {place} with torch.load()."
        except Exception as error:  # the caller's own error is the one to raise
            cause = f"{type(error).__name__}: {error}"
    return f"{what} could not be written to a file ({cause})."
