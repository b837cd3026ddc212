"""What a rank has imported, and with which environment variables, so that the fork server can do the same.

torch reads variables such as OMP_NUM_THREADS as it is imported, and a script may set them first. So the server gets
those that the script has set by the time that it launches.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fabric._launch.start import rank_process

PACKAGES = "FABRIC_PRELOAD"
"""An environment variable that asks a rank to report its imports of these packages."""
_WORTH_REPORTING = 50  # modules. A restart imports fewer in no time, while the server would have to start again

Changes = dict[str, str | None]
"""Environment variables that have been set, or removed (None)."""


@dataclass(frozen=True)
class Imports:
    """A rank's report to `fabric run`."""

    modules: list[str]
    path: list[str]
    changes: Changes


def at_first_launch(packages: list[str], check: Callable[[Changes], None] | None) -> None:
    """When the script launches, begin to report its imports. In a forked rank, `check` its variables instead."""
    start, pid = dict(os.environ), os.getpid()

    def at_launch() -> None:
        rank_process.at_launch.remove(at_launch)
        if os.getpid() != pid:
            return  # a helper that the script has forked
        changes = _changes_since(start)
        if check is not None:
            check(changes)
        else:
            threading.Thread(target=_report, args=(packages, changes), name="fabric imports", daemon=True).start()

    rank_process.at_launch.append(at_launch)


def _changes_since(start: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    names = {*start, *now} - {"PL_GLOBAL_SEED", "PL_SEED_WORKERS"}  # from `seed_everything`, which may differ by rank
    return {name: now.get(name) for name in names if now.get(name) != start.get(name)}


def _report(packages: list[str], changes: Changes) -> None:
    """Report whenever the imports pause, since optimizers and model libraries import much on first use."""
    reported = None
    with contextlib.suppress(OSError):  # `fabric run` has gone
        while True:
            count = len(sys.modules)
            time.sleep(1)
            if count == len(sys.modules) and (reported is None or count >= reported + _WORTH_REPORTING):
                reported = count
                rank_process.send(None, Imports(_modules_of(packages), list(map(str, sys.path)), changes))


def _modules_of(packages: list[str]) -> list[str]:
    """In the order of the packages. The names include some that cannot be imported, such as aliases."""
    loaded = sys.modules.copy()
    return [name for package in packages for name in sorted(loaded) if f"{name}.".startswith(f"{package}.")]
