"""Finding the line of the user's own code that led to a call."""

import contextlib
import os
import sys
import sysconfig
import threading
import warnings
from types import FrameType

from fabric._core.process.origin import PACKAGE_FOLDER

_NOT_THE_USERS = (
    PACKAGE_FOLDER + os.sep,
    os.path.join(sysconfig.get_path("platlib"), "torch") + os.sep,
    os.path.join(sysconfig.get_path("platlib"), "tqdm") + os.sep,
    contextlib.__file__,
)


def is_users(filename: str) -> bool:
    """Whether a file lies outside fabric and the libraries that stand between it and a loop."""
    return not filename.startswith(_NOT_THE_USERS)


def call_site() -> tuple[str, int]:
    """The file and line of the innermost frame of the user's own code. Cheap enough for every step."""
    frame = _nearest_users_frame(sys._getframe(1))
    if frame is None:
        # Autograd calls a device's hooks from a thread of its own, while the main one waits at the user's line.
        frame = _nearest_users_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def _nearest_users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def show_site(filename: str, line: int) -> str:
    """A site as `train.py:88`, relative to the working directory where it lies under it."""
    with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
        filename = filename.removeprefix(os.getcwd() + os.sep)
    return f"{filename}:{line}" if filename else ""


def warn(message: str) -> None:
    """Issue a UserWarning that points at the user's line."""
    level = 2
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
