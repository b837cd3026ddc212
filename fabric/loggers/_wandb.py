"""Metrics as a run of Weights & Biases."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from typing_extensions import override

from fabric._core.config.optional import is_instance, require
from fabric._core.process.log import logger
from fabric._step.module import original
from fabric.errors import UsageError
from fabric.loggers._builtin import expand
from fabric.loggers._tracker import TrackerLogger, key_in_job
from fabric.loggers._values import flatten_metrics, nested

# Lightning's name. W&B's own step may only grow, so it would drop the steps that a resumed job repeats.
_STEP = "trainer/global_step"

_RUNS_OF_LOGGERS: set[str] = set()
"""The ids of the runs that a logger has started, rather than the script."""


def _check_is_scripts_run(run_id: str) -> None:
    """In a sweep, each trial's metrics would otherwise go to the first trial's run."""
    if run_id in _RUNS_OF_LOGGERS:
        raise UsageError(
            f"Another WandbLogger's run, {run_id}, is still in progress. For a new run, first call finalize() on that "
            "logger, or wandb.finish(). To log to the same run, pass experiment=wandb.run."
        )


class WandbLogger(TrackerLogger):
    """Logs to a run of Weights & Biases, which `experiment` gives. Needs the `wandb` extra.

    Args:
        name: The run's name.
        save_dir: Where W&B keeps its local files.
        version: The run's id. A run that has it already is continued. By default `WANDB_RUN_ID`, or else an id that
            stays the same when `fabric run` or torchrun restarts the job.
        offline: Only write local files, for `wandb sync`.
        dir: The same as `save_dir`.
        id: The same as `version`.
        anonymous: Allow logging without an account.
        project: By default `WANDB_PROJECT`, or else "lightning_logs".
        log_model: Must be False.
        experiment: A run that you have started, and will finish.
        prefix: Put before each metric's name, with a `-`.
        **kwargs: Arguments of `wandb.init`, such as `entity`, `group` and `tags`.

    Example:
        `Fabric(loggers=WandbLogger(project="digits"))`
    """

    def __init__(
        self,
        name: str | None = None,
        save_dir: str | os.PathLike[str] | None = None,
        version: str | None = None,
        offline: bool = False,
        dir: str | os.PathLike[str] | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Any = None,
        prefix: str = "",
        **kwargs: Any,
    ) -> None:
        require("wandb", "WandbLogger")
        self.name = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        """The project, as in Lightning."""
        self.save_dir = expand(save_dir or dir or os.environ.get("WANDB_DIR", "."))
        run_id = version if version is not None else id
        if run_id is None:
            run_id = os.environ.get("WANDB_RUN_ID") or key_in_job("wandb", self.name, name)
        super().__init__(None if run_id is None else str(run_id), prefix, log_model)
        self._scripts_run = experiment
        """A run that this logger has not started, and so does not finish."""
        self._init = {"name": name, "project": self.name, "dir": os.path.abspath(self.save_dir), "resume": "allow"}
        if offline:
            self._init["mode"] = "offline"
        if anonymous:
            self._init["anonymous"] = "allow"
        self._init |= kwargs
        self._has_step = False
        self._was_current = False
        """Whether the run was `wandb.run` when it was opened."""

    @property
    @override
    def version(self) -> str | None:
        """The run's id. Ranks other than 0 know it once they have launched."""
        if self._scripts_run is not None:
            return self._scripts_run.id
        if self._run_id is None and self._is_writer:
            self._run_id = os.urandom(8).hex()
        return self._run_id

    @override
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers, and W&B's own types such as `wandb.Image`."""
        if self._is_writer:
            run, row = self._opened(), self._prefixed(metrics)
            if step is not None:
                self._define_step()
                row |= flatten_metrics({_STEP: step})
            run.log(row)

    @override
    def log_hyperparams(self, params: Any) -> None:
        """Add a dict, a `Namespace` or a dataclass to the run's config."""
        if self._is_writer:
            self._opened().config.update(nested(params), allow_val_change=True)

    def watch(self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        """Record histograms of rank 0's gradients or parameters, as `wandb.watch` does."""
        self.experiment.watch(original(model), log=log, log_freq=log_freq, log_graph=log_graph)

    @override
    def _takes_as_is(self, value: Any) -> bool:
        """W&B's charts are dataclasses, and it draws a large array as a histogram."""
        return type(value).__module__.startswith("wandb.") or is_instance(value, "numpy", "ndarray")

    def _define_step(self) -> None:
        """Make it the x-axis. Not before the first step: rows without any would all be drawn at 0."""
        if not self._has_step:
            self._has_step = True
            self._handle.define_metric(_STEP)
            self._handle.define_metric("*", step_metric=_STEP, step_sync=True)

    @property
    def _was_finished_by_script(self) -> bool:
        """Whether the script has called `wandb.finish()`. Values that were still on the device arrive after that."""
        return self._was_current and sys.modules["wandb"].run is not self._handle

    @override
    def _opened(self) -> Any:
        if self._is_open and self._was_finished_by_script:
            run = self._handle
            self._init |= {"project": run.project, "entity": run.entity or None}
            self._run_id, self._scripts_run, self._opened_by = run.id, None, None
        return super()._opened()

    @override
    def _open(self) -> Any:
        import wandb

        if self._scripts_run is None and wandb.run is not None and not self._init.get("reinit"):
            if wandb.run.id != self._run_id:
                _check_is_scripts_run(wandb.run.id)
                logger.info("the WandbLogger logs to the run %s, which the script has started", wandb.run.id)
            self._scripts_run = wandb.run
        run = self._scripts_run or wandb.init(id=self.version, **self._init)
        if self._scripts_run is None:
            _RUNS_OF_LOGGERS.add(run.id)
        self._has_step, self._was_current = False, run is wandb.run
        return run

    @override
    def _close(self, succeeded: bool) -> None:
        if self._scripts_run is None and not self._was_finished_by_script:
            self._handle.finish(exit_code=0 if succeeded else 1)
