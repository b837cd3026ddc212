"""The version of what fabric adds to a checkpoint."""

from typing import Any

from fabric.errors import CheckpointError

VERSION = 1
KEY = "__fabric__"


def check_version(place: object, version: Any) -> None:
    """Raise unless this release can read that version."""
    if not isinstance(version, int) or version > VERSION:
        raise CheckpointError(
            f"{place} has format version {version!r}, and this release of fabric reads up to {VERSION}. Upgrade fabric."
        )
