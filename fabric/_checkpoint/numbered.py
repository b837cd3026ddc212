"""A folder of checkpoints that are named by step."""

import re

from fabric._checkpoint.storage import Place, clear_temporaries
from fabric._core.sites import warn
from fabric.errors import ConfigError

_NAME = r"checkpoint-(\d{8,})\.(?:ckpt|shards)"


def place_for(folder: Place, step: int, sharded: bool) -> Place:
    """Where the checkpoint of a step goes."""
    return folder / f"checkpoint-{step:08d}.{'shards' if sharded else 'ckpt'}"


def listing(folder: Place) -> list[tuple[int, str]]:
    """The steps and names of the folder's checkpoints, the newest first."""
    names = folder.names() if folder.kind() != "file" else None
    if names is None or ("manifest.json" in names and any(name.endswith(".distcp") for name in names)):
        raise ConfigError(
            f"{folder} is one checkpoint or file, not a folder of numbered ones. Use fabric.load() or save()."
        )
    return sorted(((int(match[1]), name) for name in names if (match := re.fullmatch(_NAME, name))), reverse=True)


def prepare(folder: Place, step: int) -> None:
    """Clear what killed saves have left, and warn if `resume` would not choose the checkpoint to come."""
    later = [name for number, name in listing(folder) if number > step and _is_committed(folder / name)]
    if later:
        warn(
            f"{folder / later[0]} is later than step {step}, so resume() will prefer it. Use a new folder for a new run."
        )
    clear_temporaries(folder, _NAME)


def prune(written: Place, step: int, keep: int | None) -> None:
    """Once `written` is committed, delete all but the newest `keep` up to it, and any that never were committed."""
    kept = 1
    for number, name in listing(written.parent):
        place = written.parent / name
        if number > step or name == written.name:
            continue
        if number < step and _is_committed(place) and (keep is None or kept < keep):
            kept += 1
            continue
        if name.endswith(".shards"):
            (place / "manifest.json").remove()  # first, so that a half-deleted one is never taken for damaged
        place.remove()


def _is_committed(place: Place) -> bool:
    return place.name.endswith(".ckpt") or (place / "manifest.json").kind() is not None
