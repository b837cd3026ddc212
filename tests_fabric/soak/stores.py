"""Three kinds of storage over one folder on the disk, so that an attempt may use another than the one before it."""

import errno
import io
import os
import sys
import tempfile
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

CHECKPOINTS = "checkpoints[0,1]"
"""The name of the folder, which is also a pattern that does not match it."""


def location(path, storage):
    """What to give fabric for a path. Call this in the process that saves."""
    if storage == "object store":
        return f"{ObjectStore.protocol}://{path}"
    if storage == "mount":
        sys.addaudithook(_refuse_what_a_mount_lacks)
    return path


def _refuse_what_a_mount_lacks(event, arguments):
    if event in ("os.rename", "os.chmod") and CHECKPOINTS in str(arguments[0]):
        raise OSError(errno.ENOSYS, "Function not implemented")


class ObjectStore(LocalFileSystem):
    """As on Azure, there is no rename and no lock, and an upload appears when it is complete."""

    protocol = "soak"
    mv = fsspec.AbstractFileSystem.mv

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix(f"{cls.protocol}://")

    def unstrip_protocol(self, name):
        return f"{self.protocol}://{name}"

    def _open(self, path, mode="rb", **kwargs):
        if "w" in mode:
            return _Upload(path)
        return io.BytesIO() if Path(path).is_fifo() else super()._open(path, mode, **kwargs)  # a store has no pipes


class _Upload(io.BytesIO):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self):
        if not self.closed:
            descriptor, temporary = tempfile.mkstemp(dir=self.path.partition(CHECKPOINTS)[0])
            with open(descriptor, "wb") as file:
                file.write(self.getvalue())
            super().close()
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(temporary, self.path)


fsspec.register_implementation(ObjectStore.protocol, ObjectStore, clobber=True)
