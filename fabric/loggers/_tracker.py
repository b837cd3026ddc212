"""What the loggers for experiment trackers share: one run, which rank 0 opens at its first use and ends at exit.

A restarted job must find its run again, perhaps on another machine and before it has loaded a checkpoint. So nothing is
stored. The run has a key, made from the job's identity and the logger's names, which a restart computes again.
"""

import atexit
import hashlib
import os
from abc import abstractmethod
from collections import Counter
from typing import Any

from typing_extensions import override

from fabric._core.process import exit_hooks
from fabric._launch.detect import job_identity
from fabric.errors import ConfigError
from fabric.loggers._builtin import BuiltinLogger
from fabric.loggers.logger import _DummyExperiment

_constructed: Counter[str] = Counter()
"""How many loggers this process has made with the same names. Each of them is another run."""


class TrackerLogger(BuiltinLogger):
    """Logs to a run that another library keeps."""

    def __init__(self, run_id: str | None, prefix: str, log_model: bool | str) -> None:
        if log_model:
            raise ConfigError(
                f"log_model={log_model!r} needs the ModelCheckpoint of Lightning's Trainer. Leave it out, and upload "
                "the files that you save through logger.experiment."
            )
        self._run_id = run_id
        self._prefix = prefix
        self._handle: Any = None
        self._opened_by: int | None = None
        """The id of the process that has the run open. A forked rank must leave its parent's handle alone."""

    @property
    def experiment(self) -> Any:
        """The tracker's own object, for images and the like. On ranks other than 0, its methods do nothing."""
        if not self._is_writer:
            return _DummyExperiment()
        self.save()
        return self._experiment()

    def _experiment(self) -> Any:
        return self._opened()

    @override
    def save(self) -> None:
        self._deliver_queued()

    @override
    def finalize(self, status: str = "success") -> None:
        """End the run, as a failure unless `status` is "success" or "finished". Logging more opens it again."""
        try:
            self.save()
        finally:
            if self._is_open:
                self._opened_by = None
                self._close(succeeded=status.lower() in ("success", "finished"))

    @abstractmethod
    def _open(self) -> Any:
        """Start or continue the run, set `_run_id`, and return the tracker's object."""

    @abstractmethod
    def _close(self, succeeded: bool) -> None:
        """End the run."""

    @property
    def _is_open(self) -> bool:
        return self._opened_by == os.getpid()

    def _opened(self) -> Any:
        if not self._is_open:
            self._handle = self._open()
            self._opened_by = os.getpid()
            exit_hooks.at_end(self._end)
            atexit.register(self._end)  # this runs before the handler that the tracker has just registered
        return self._handle

    def _end(self) -> None:
        if self._is_open:
            self.finalize("failed" if exit_hooks.has_failed() else "success")

    @override
    def _set_version(self, version: str) -> None:
        self._run_id = version

    @override
    def _before_first_entry(self) -> None:
        self._opened()

    @override
    def _before_spawn(self) -> None:
        super()._before_spawn()
        self.finalize()  # rank 0 continues the run, and two processes must not have it open

    @override
    def __getstate__(self) -> dict[str, Any]:
        self.save()
        return {**vars(self), "_handle": None, "_opened_by": None, "_log_queue": None}


def key_in_job(*names: str | None) -> str | None:
    """The key of a new logger with these names, or None if the launcher does not restart this job."""
    job = job_identity.job_key()
    if job is None:
        return None
    _constructed[repr(names)] += 1
    return digest(repr((job, names, _constructed[repr(names)])))


def digest(text: str) -> str:
    """A word that any tracker takes as an id or in a query."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
