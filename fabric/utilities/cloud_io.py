"""Lightning's helper for paths that may be URLs."""

from typing import Any

from fsspec.core import url_to_fs

from fabric._core.config.lazy_names import explain_lacking
from fabric.utilities.types import _PATH


def get_filesystem(path: _PATH, **kwargs: Any) -> Any:
    """The fsspec file system of a path or URL."""
    return url_to_fs(str(path), **kwargs)[0]


explain_lacking(__name__, {"_atomic_save": "Use fabric.save().", "_load": "Use fabric.load(path)."})
