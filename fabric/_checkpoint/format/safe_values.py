"""The values that a load accepts beyond those of `torch.load(weights_only=True)`, because building them runs no code.

They are what a training script keeps without thinking: a best score from `np.mean`, a `Path`, its parsed arguments.
"""

import argparse
import pathlib
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_NUMBER_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_LOCK = threading.Lock()


def _numpy_scalar(dtype: Any, data: Any) -> Any:
    """Stands in for NumPy's own function, which in some versions unpickles the data of an object."""
    if isinstance(dtype, np.dtype) and dtype.char == "U" and isinstance(data, bytes):
        return np.str_(data.decode("utf-32-be" if dtype.byteorder == ">" else "utf-32-le"))
    if not isinstance(dtype, np.dtype) or dtype.char not in _NUMBER_CODES or not isinstance(data, bytes):
        raise pickle.UnpicklingError("a NumPy scalar is neither a number nor a string")
    return np.frombuffer(data, dtype)[0]


_ALLOWED: list[Any] = [
    argparse.Namespace,
    type(torch.__version__),
    np.dtype,
    *{type(np.dtype(code)) for code in _NUMBER_CODES + "U"},
    *((_numpy_scalar, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")),
    *(
        (kind, f"{module}.{kind.__name__}")
        for kind in (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
        for module in ("pathlib", "pathlib._local")  # the second is their home in Python 3.13
    ),
]


@contextmanager
def allowed() -> Iterator[None]:
    """A context in which torch accepts them. Its list is the process's, so what the user has put there stays."""
    with _LOCK:
        users = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _ALLOWED if entry not in users]):
            yield
