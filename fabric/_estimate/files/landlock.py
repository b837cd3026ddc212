"""Having Linux refuse the writes that the overlay cannot see: those of native code, and of child processes."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# From linux/landlock.h and linux/prctl.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """Restrict this process and its children for good. Does nothing on a system without Landlock."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None, use_errno=True)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 2:  # the first version refuses every move between folders, which a download makes
        return
    writes = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE | (_TRUNCATE if version > 2 else 0)
    rules = _checked(libc.syscall(_CREATE_RULESET, struct.pack("=Q", writes), ctypes.c_size_t(8), 0))
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _checked(libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", writes, descriptor), 0))
        os.close(descriptor)
    _checked(libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(libc.syscall(_RESTRICT_SELF, rules, 0))
    os.close(rules)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock has failed: {os.strerror(ctypes.get_errno())}")
    return result
