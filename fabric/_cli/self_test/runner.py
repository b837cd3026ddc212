"""Starting ranks for the trials, and watching them from outside, where no hang or crash can reach.

The ranks of a group start once. When a trial fails by an error, a crash or its time limit, they are all ended, and new
ones take up the trials after it.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from fabric._cli.self_test.progress import Outcome, Progress
from fabric._cli.self_test.table import Table
from fabric._cli.self_test.trials import Group, plan_groups
from fabric._core.config.settings import TPU_DEVICE_TYPES
from fabric._launch.detect.cluster import detect
from fabric._launch.start import rank_process
from fabric._launch.start.from_script import plan
from fabric._launch.supervise.failure import Failure
from fabric._launch.supervise.record_signals import record_signals
from fabric._launch.supervise.supervisor import supervise
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError

_START_UP = "start-up"
_TIME_LIMIT, _TIME_LIMIT_ON_TPU = 60.0, 300.0  # a TPU compiles in each row
_LEAST_START_UP_LIMIT = 120.0  # importing torch from a network disk is slow
_GRACE_PERIOD = 2.0


def run(
    accelerator: Accelerator,
    devices: str | None,
    strategies: Sequence[str],
    precisions: Sequence[str],
    time_limit: float | None,
) -> int:
    """Print a row for each trial, and return how many have failed."""
    if (outer := detect()) and outer.ranks.world_size > 1:
        raise ConfigError(
            f"This command is one of {outer.ranks.world_size} processes that {outer.launcher} has started, but "
            "`fabric doctor --train` starts its own ranks. Run it once, as with `srun --ntasks=1`."
        )
    groups = plan_groups(accelerator, devices, strategies, precisions)
    time_limit = time_limit or (_TIME_LIMIT_ON_TPU if accelerator.name in TPU_DEVICE_TYPES else _TIME_LIMIT)
    table = Table()
    for group in groups:
        while group.trials:
            with tempfile.TemporaryDirectory(prefix="fabric-doctor-") as folder:
                finished = _Launch(group, Path(folder), time_limit, table).run(accelerator)
            group = replace(group, trials=group.trials[finished:])
    table.finish()
    return table.failures


class _Launch:
    """One start of a group's ranks."""

    def __init__(self, group: Group, folder: Path, time_limit: float, table: Table) -> None:
        self._group, self._folder, self._time_limit, self._table = group, folder, time_limit, table
        self._progress, self._output = Progress(folder), folder / "output.txt"
        self._finished = 0
        self._stage, self._since = _START_UP, time.monotonic()
        self._timeout: Failure | None = None

    def run(self, accelerator: Accelerator) -> int:
        """Return, once the ranks have gone, how many of the group's trials have a row. That is at least one."""
        group = self._group
        target = ["-m", f"{__package__}.ranks", json.dumps(astuple(group)), str(self._folder)]
        accelerator.before_launch(group.processes, 1)
        clusters, port_holder = plan(group.processes, 1)
        assert port_holder is not None
        with port_holder, self._output.open("w") as output, record_signals() as received:
            streams = (output.fileno(), output.fileno())
            workers = [rank_process.start(target, cluster, {}, str(self._folder), streams) for cluster in clusters]
            failure = supervise(workers, lambda: received, _GRACE_PERIOD, self._watch, answer_ctrl_c=False)
        if received:
            sys.exit(128 + received[0])
        if self._timeout is None:
            self._print_new_rows()
        if failure or self._finished < len(group.trials):
            self._print_failure(failure or Failure("the ranks ended without a result"))
        return self._finished

    def _watch(self) -> Failure | None:
        """The supervisor calls this often, and ends the ranks if it gives a failure."""
        if self._timeout is None:
            self._print_new_rows()
            limit = max(self._time_limit, _LEAST_START_UP_LIMIT) if self._stage == _START_UP else self._time_limit
            if time.monotonic() > self._since + limit:
                self._timeout = Failure(f"no result after {limit:g} s")
        return self._timeout

    def _print_new_rows(self) -> None:
        for event in self._progress.read_new():
            if isinstance(event, Outcome):
                self._print_row(event)
                self._stage = "the exit" if self._finished == len(self._group.trials) else "the launch"
                continue
            if self._stage == _START_UP:
                self._since = time.monotonic()
            self._stage = event

    def _print_row(self, outcome: Outcome) -> None:
        trial, now = self._group.trials[self._finished], time.monotonic()
        self._table.add(trial.strategy, trial.precision, len(self._group.devices), now - self._since, outcome)
        self._finished, self._since = self._finished + 1, now

    def _print_failure(self, failure: Failure) -> None:
        summary = re.sub(r" at \S*( runpy>|runpy\.py):\d+", "", failure.summary)  # no line of a user's is involved
        outcome = Outcome("FAILED", f"In {self._stage}: {summary}")
        self._table.keep_details(self._output.read_text(errors="replace") + failure.details)
        if self._finished == len(self._group.trials):
            self._table.add("(exit)", "", len(self._group.devices), time.monotonic() - self._since, outcome)
            return
        self._print_row(outcome)
        while self._stage == _START_UP and self._finished < len(self._group.trials):  # each would fail in the same way
            self._print_row(Outcome("FAILED", "The ranks did not start."))
