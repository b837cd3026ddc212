"""Metrics as a run of MLflow."""

import functools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import override

from fabric._core.config.optional import require
from fabric._core.process.log import logger
from fabric.loggers._builtin import expand
from fabric.loggers._tracker import TrackerLogger, digest, key_in_job
from fabric.loggers._values import flatten, scalars

_KEY_TAG = "fabric.run_key"
_MAX_NAME_LENGTH, _MAX_PARAM_LENGTH = 250, 6000  # MLflow's limits
_MAX_WAITING_METRICS = 1000  # as many as MLflow takes in one request
_MAX_SECONDS_BETWEEN_REQUESTS = 30

_given_names: dict[str, str] = {}
"""For each name in MLflow, the one that the script has logged."""


class MLFlowLogger(TrackerLogger):
    """Logs to a run of MLflow. `experiment` gives the `MlflowClient`. Needs the `mlflow` extra.

    Args:
        experiment_name: The experiment, which is created if need be.
        run_name: The name of a new run.
        tracking_uri: A server, a database or a folder. By default `MLFLOW_TRACKING_URI`, or else `save_dir`.
        tags: The tags of a new run.
        save_dir: The folder for runs, if there is no tracking URI.
        log_model: Must be False.
        prefix: Put before each metric's name, with a `-`.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: An existing run to continue.
        synchronous: With False, metrics are collected, and sent every 30 seconds and before each checkpoint.
        run_key: Any text. The experiment's run that was started with the same key is continued. By default a key that
            stays the same when `fabric run` or torchrun restarts the job.

    Example:
        `Fabric(loggers=MLFlowLogger("digits"))`
    """

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, Any] | None = None,
        save_dir: str | os.PathLike[str] | None = "./mlruns",
        log_model: bool | str = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
        run_key: str | None = None,
    ) -> None:
        require("mlflow", "MLFlowLogger")
        super().__init__(run_id, prefix, log_model)
        self.tags = {name: str(value) for name, value in (tags or {}).items()}
        self._tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if self._tracking_uri and ":" not in str(self._tracking_uri):  # a URL may have a `$` in its password
            self._tracking_uri = expand(self._tracking_uri)
        self.save_dir = None if self._tracking_uri else os.path.abspath(expand(save_dir or "./mlruns"))
        self._experiment_name, self._run_name = experiment_name, run_name
        self._artifact_location = artifact_location
        self._run_key = key_in_job("mlflow", experiment_name, run_name) if run_key is None else digest(str(run_key))
        self._sends_at_once = synchronous is not False
        self._ended_by: int | None = None
        """The id of the process that has ended the run, and still has its client."""
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()

    @property
    def run_id(self) -> str | None:
        """The run's id. Ranks other than 0 know it once they have launched."""
        if self._run_id is None and self._is_writer:
            self._opened()
        return self._run_id

    @property
    @override
    def version(self) -> str | None:
        """The same as `run_id`."""
        return self.run_id

    @property
    def experiment_id(self) -> str | None:
        """The id of the run's experiment, on rank 0."""
        return self._experiment().get_run(self._run_id).info.experiment_id if self._is_writer else None

    @property
    def name(self) -> str | None:
        """The same as `experiment_id`, as in Lightning."""
        return self.experiment_id

    @override
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers as metrics. Those cannot be text, which becomes the artifact `NAME/STEP.txt`."""
        if not self._is_writer:
            return
        from mlflow.entities import Metric

        self._opened()
        milliseconds = int(time.time() * 1000)
        for name, value in scalars(self._prefixed(metrics)).items():
            if isinstance(value, str):
                self._handle.log_text(self._run_id, value, f"{_valid_name(name)}/{int(step or 0)}.txt")
            else:
                self._waiting.append(Metric(_valid_name(name), float(value), milliseconds, int(step or 0)))
        is_due = time.monotonic() - self._sent_at > _MAX_SECONDS_BETWEEN_REQUESTS
        if self._sends_at_once or is_due or len(self._waiting) >= _MAX_WAITING_METRICS:
            self._send()

    @override
    def log_hyperparams(self, params: Any) -> None:
        """Add a dict, a `Namespace` or a dataclass to the run's parameters, which MLflow never lets change.

        So a new value for one of them becomes the run's tag of that name.
        """
        if not self._is_writer:
            return
        from mlflow.entities import Param

        client = self._opened()
        earlier = client.get_run(self._run_id).data.params
        given = {_valid_name(name): str(value)[:_MAX_PARAM_LENGTH] for name, value in flatten(params).items()}
        for name, value in given.items():
            if earlier.get(name, value) != value:
                client.set_tag(self._run_id, name, value)
                logger.info("the MLflow run keeps the parameter %s=%s, and has %s as a tag", name, earlier[name], value)
        new = [Param(name, value) for name, value in given.items() if name not in earlier]
        client.log_batch(self._run_id, params=new, synchronous=True)

    @override
    def save(self) -> None:
        super().save()
        if self._is_open:
            self._send()

    @override
    def _experiment(self) -> Any:
        """The client outlives the run. Opening that again, only to read it, would change its status."""
        return self._handle if self._handle and self._ended_by == os.getpid() else self._opened()

    def _send(self) -> None:
        # Taken out first: a value that the server refuses would otherwise fail every later request.
        metrics, self._waiting = self._waiting, []
        self._sent_at = time.monotonic()
        if metrics:
            self._handle.log_batch(self._run_id, metrics=metrics, synchronous=True)

    @override
    def _open(self) -> Any:
        from mlflow import MlflowClient

        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # without which MLflow refuses a plain folder
        client = MlflowClient(self._tracking_uri or Path(str(self.save_dir)).as_uri())
        self._waiting = []  # in a forked rank, these are its parent's
        self._run_id = self._run_id or self._find_or_create_run(client)
        client.update_run(self._run_id, status="RUNNING")
        return client

    def _find_or_create_run(self, client: Any) -> str:
        from mlflow.tracking.context.registry import resolve_tags

        experiment = client.get_experiment_by_name(self._experiment_name)
        if experiment is None:
            experiment_id = client.create_experiment(self._experiment_name, self._artifact_location)
        else:
            experiment_id = experiment.experiment_id
        tags = resolve_tags(self.tags)  # adds the user, the script and its commit
        if self._run_key is not None:
            if runs := client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{self._run_key}'", max_results=1):
                return runs[0].info.run_id
            tags[_KEY_TAG] = self._run_key
        if self._run_name is not None:
            tags["mlflow.runName"] = self._run_name
        return client.create_run(experiment_id, tags=tags).info.run_id

    @override
    def _close(self, succeeded: bool) -> None:
        self._ended_by = os.getpid()
        self._handle.set_terminated(self._run_id, "FINISHED" if succeeded else "FAILED")


@functools.cache  # so that it is said once
def _valid_name(name: str) -> str:
    """A name that MLflow takes, and that no other is logged under. It must be a relative path in its shortest form."""
    parts = re.sub(r"[^\w/. :-]", "", name).split("/")
    valid = "/".join(part for part in parts if part not in ("", ".", ".."))
    if valid.startswith(".."):
        valid = valid.lstrip("./")
    lacks_last_part = parts[-1] in ("", ".", "..")  # in a folder of runs, "accuracy" cannot be beside "accuracy/top1"
    if not valid or lacks_last_part or len(valid) > _MAX_NAME_LENGTH or _given_names.setdefault(valid, name) != name:
        ending = "-" + digest(name)[:8]
        valid = valid[: _MAX_NAME_LENGTH - len(ending)] + ending
    if valid != name:
        logger.info("MLflow cannot take the name %r as it is, so it is logged as %r", name, valid)
    return valid
