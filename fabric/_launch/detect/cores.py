"""How many cores a process can really use, and how many threads that leaves each rank."""

import functools
import math
import os
from pathlib import Path


def thread_share(sharing: int) -> int | None:
    """This process's cores divided among the ranks that share them, or None if torch's own number of threads stands."""
    if "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ:
        return None
    share = max(1, usable_cores() // sharing)
    return None if sharing == 1 and share == len(cores()) else share


def cores() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy. A container sees all of its machine's, whatever its quota."""
    return math.ceil(min(len(cores()), cpu_quota()))


@functools.cache
def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """The lowest CPU limit, in cores, of a process's control group and of those above it."""
    try:
        memberships = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    except OSError:
        return math.inf  # not Linux
    quota = math.inf
    for _, controllers, group in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        for mount in mounts:
            root, folder, kind = mount[3], Path(mount[4]), mount[mount.index("-") + 1]
            if kind != ("cgroup" if controllers else "cgroup2"):
                continue
            # A container's mount begins at its own group.
            below = Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
            quota = min(quota, *(_quota_of(folder / level) for level in (below, *below.parents)))
    return quota


def _quota_of(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and version 1
        try:
            allowed, period = " ".join((group / name).read_text() for name in names).split()
        except OSError:
            continue
        if allowed not in ("max", "-1"):
            return int(allowed) / int(period)
    return math.inf
