"""Metrics as TensorBoard events."""

import os
from collections.abc import Mapping
from typing import Any

from typing_extensions import override

from fabric._core.config.optional import installed_version, is_installed
from fabric._step.module import original
from fabric.errors import ConfigError
from fabric.loggers._folder import FolderLogger
from fabric.loggers._values import flatten, scalars
from fabric.loggers.logger import _DummyExperiment

_TENSORBOARD_AVAILABLE = installed_version("tensorboard") is not None


class TensorBoardLogger(FolderLogger):
    """Writes TensorBoard's events in `root_dir/name/version_N`. Needs the `tensorboard` extra.

    Args:
        root_dir: As for `CSVLogger`.
        name: As for `CSVLogger`.
        version: As for `CSVLogger`.
        default_hp_metric: Give `log_hyperparams` the placeholder metric without which TensorBoard hides them.
        prefix: As for `CSVLogger`.
        sub_dir: A folder inside the version's.
        **kwargs: Arguments of `torch.utils.tensorboard.SummaryWriter`.

    Example:
        `Fabric(loggers=TensorBoardLogger("logs"))`
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        if not is_installed("tensorboard"):
            raise ModuleNotFoundError("TensorBoardLogger needs tensorboard. Run: pip install tensorboard")
        super().__init__(root_dir, name, version, prefix)
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._placeholder = {"hp_metric": -1} if default_hp_metric else {}
        self._kwargs = kwargs
        self._hparams: dict[str, Any] = {}

    @property
    def experiment(self) -> Any:
        """The `SummaryWriter`, for images and the like. On other ranks than 0, its methods do nothing."""
        return self._writer if self._is_writer else _DummyExperiment()

    @override
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers as scalars, and strings as text."""
        for name, value in scalars(self._prefixed(metrics)).items():
            if isinstance(value, str):
                self.experiment.add_text(name, value, step)
            else:
                self.experiment.add_scalar(name, value, step)

    @override
    def log_hyperparams(
        self, params: Any, metrics: Mapping[str, Any] | float | None = None, step: int | None = None
    ) -> None:
        """Record a dict, a `Namespace` or a dataclass, with the metrics by which runs are to be compared."""
        self._hparams |= {k: v if isinstance(v, int | float | str) else str(v) for k, v in flatten(params).items()}
        if metrics is None:
            metrics = self._placeholder
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if metrics and self._is_writer:
            self._writer.add_hparams(self._hparams, scalars(self._prefixed(metrics)), run_name=".", global_step=step)

    @override
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Trace the model on an example input."""
        if input_array is None:
            input_array = getattr(model, "example_input_array", None)
        if input_array is None:
            raise ConfigError("log_graph() cannot trace a model without an example input. Pass one as `input_array`.")
        self.experiment.add_graph(original(model), input_array)

    @override
    def _version_folder(self) -> str:
        return os.path.join(super()._version_folder(), self.sub_dir) if self.sub_dir else super()._version_folder()

    @override
    def _open(self, folder: str) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self._fs.unstrip_protocol(folder).removeprefix("file://"), **self._kwargs)
