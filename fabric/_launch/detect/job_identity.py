"""What stays the same on all ranks of a job and through all its restarts, and differs from any other job.

An experiment tracker's run is chosen by it. `fabric run` passes it in an environment variable, which each rank removes,
since a program that a rank starts is a job of its own. The job's start time stays, for scripts to name folders by.
"""

import os
from datetime import datetime

from fabric._launch.detect.cluster import detect

_VARIABLE = "FABRIC_JOB_IDENTITY"
START_TIME = "FABRIC_JOB_START"
_identity: str | None = None


def new() -> str:
    """The local time and a random word. Of several machines, all take that of the first to come."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S} {os.urandom(8).hex()}"


def environment(identity: str) -> dict[str, str]:
    """The variables that give a rank this identity."""
    return {_VARIABLE: identity, START_TIME: identity.split()[0]}


def take_from_environment() -> None:
    """Called as a rank starts."""
    global _identity
    _identity = os.environ.pop(_VARIABLE, None)


def job_key() -> str | None:
    """Text that this rank will find again after a restart, or None if its launcher does not restart it."""
    if _identity is not None:
        return _identity
    # torchrun's run id is often "none". The folder of its error files is made once for each command, with a new name.
    folder, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    return folder if found and detect() is not None else None
