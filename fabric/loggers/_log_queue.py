"""Between `Fabric.log` and the loggers.

Reading a device tensor makes the host wait for the device, so a logged tensor is copied in the background, and its
entry waits in a queue. Each later call of `log` delivers the entries whose copies have arrived. Entries reach the
loggers in the order in which they were logged, and all of them do before a checkpoint is saved or the process ends.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from fabric._core.process import exit_hooks
from fabric._core.process.callsite import warn
from fabric._core.tensors import shards, tree
from fabric._launch.detect.cluster import LAUNCH
from fabric._storage.url_secrets import errors_without_secrets, hide_secrets
from fabric.errors import ConfigError, UsageError
from fabric.loggers._builtin import BuiltinLogger
from fabric.strategies import Strategy

_MAX_QUEUED = 100
_PATIENCE_AFTER_FAILURE = 3.0  # seconds
_Failures = list[tuple[Any, Exception]]
"""Each with the logger that raised it."""


class _PendingValue:
    """A tensor on its way to the host. See `Accelerator.to_host_async`."""

    def __init__(self, read: Callable[[bool], Any]) -> None:
        self._read = read
        self._copy: Any = None
        self._deadline: float | None = None

    def read(self, wait: bool) -> Any:
        """The copy, or None. In a process that has failed, it may be queued behind a collective that never ends."""
        may_hang = wait and exit_hooks.is_ending_after_failure()
        if self._copy is None:
            self._copy = self._poll() if may_hang else self._read(wait)
        return self._copy

    def _poll(self) -> Any:
        self._deadline = self._deadline or time.monotonic() + _PATIENCE_AFTER_FAILURE
        while (copy := self._read(False)) is None and time.monotonic() < self._deadline:
            time.sleep(0.001)
        return copy


class LogQueue:
    """A Fabric's loggers, and the entries that wait for the device."""

    def __init__(self, strategy: Strategy) -> None:
        self._loggers: list[Any] = []
        self.strategy = strategy
        self._queue: deque[tuple[Any, list[_PendingValue]]] = deque()
        self._started = False
        self._logged_device_tensor = False
        self._exit_hook_pid: int | None = None

    @property
    def loggers(self) -> list[Any]:
        """The loggers. The caller may be about to close another library's, so that gets the queued entries first."""
        if self._queue and not all(isinstance(logger, BuiltinLogger) for logger in self._loggers):
            self.deliver()
        return self._loggers

    def _attach_builtin_loggers(self) -> list[BuiltinLogger]:
        builtin = [logger for logger in self._loggers if isinstance(logger, BuiltinLogger)]
        for logger in builtin:
            logger._log_queue = self
        return builtin

    def before_spawn(self) -> None:
        """Write what the caller has logged, and choose the versions here, so that the caller knows them afterwards."""
        self.flush()
        if self.strategy.is_global_zero:
            for logger in self._attach_builtin_loggers():
                logger._before_spawn()

    def start(self) -> None:
        """Give all ranks rank 0's versions. Called on all ranks once the job has started, perhaps more than once."""
        if self._started:
            return
        self._started = True
        strategy = self.strategy
        builtin = self._attach_builtin_loggers()
        if builtin and strategy.world_size > 1:
            versions = strategy.broadcast([logger.version for logger in builtin] if strategy.is_global_zero else [])
            for logger, version in zip(builtin, versions, strict=True):
                logger._set_version(version)

    def replace_loggers(self, loggers: list[Any]) -> None:
        """Log to these from now on. This does not communicate, so rank 0 may do it alone."""
        _check_loggers(loggers)
        self.flush()
        self._loggers = loggers
        self._attach_builtin_loggers()

    def without_loggers(self) -> "LogQueue":
        """What takes this queue's place in a pickle."""
        queue = LogQueue(self.strategy)
        queue._loggers = [_LoggerLeftBehind()]
        return queue

    def start_early(self) -> None:
        """Under a launcher rank 0 is running too, so a rank that needs the folder before `launch()` can wait for it."""
        if self.strategy.cluster and self.strategy.cluster.launcher != LAUNCH and not self.strategy.started:
            self.strategy.start()
            self.start()

    def log(self, metrics: Mapping[str, Any], step: int | None) -> None:
        """Check the values on every rank, and pass them on from rank 0."""
        if not isinstance(metrics, Mapping):
            raise ConfigError(f"log_dict() takes a dict, but got {metrics!r}. For one value, use log(name, value).")
        is_writer = self.strategy.is_global_zero and bool(self._loggers)
        pending: list[_PendingValue] = []
        start_reading = partial(self._start_reading, is_writer, pending)
        values = {
            name: value if type(value) in tree.SCALAR_TYPES else start_reading((0, name), value)
            for name, value in metrics.items()
        }
        entry = values, step if type(step) in tree.SCALAR_TYPES else start_reading((1,), step)
        if not is_writer:
            return
        self._queue.append((entry, pending))
        if self._exit_hook_pid != os.getpid():  # a forked rank needs a hook of its own
            self._exit_hook_pid = os.getpid()
            exit_hooks.at_end(self.flush)
            for logger in self._attach_builtin_loggers():
                logger._before_first_entry()
        # A full queue is drained by half, so that the host does not wait again at the very next call.
        self.deliver(keep=_MAX_QUEUED if len(self._queue) <= _MAX_QUEUED else _MAX_QUEUED // 2)

    def _start_reading(self, is_writer: bool, pending: list[_PendingValue], path: tree.Path, value: Any) -> Any:
        """The value, with each tensor replaced by its number or else by a new item of `pending`."""
        if not isinstance(value, Tensor):
            if tree.children(value) is None:
                return value
            return tree.map_leaves(partial(self._start_reading, is_writer, pending), value, path)
        if value.numel() != 1:
            name = tree.show_path(path[1:], root="metrics" if path[0] == 0 else "step")
            raise ConfigError(f"{name} has the shape {list(value.shape)}. Log one number, such as its mean.")
        value = value if type(value) is Tensor else shards.full_tensor(value)
        if value.is_cpu:
            return value.item() if is_writer else None
        self._logged_device_tensor = True
        if not is_writer:
            return None
        pending.append(_PendingValue(self.strategy.accelerator.to_host_async(value)))
        return pending[-1]

    def deliver(self, keep: int = 0) -> None:
        """Give the loggers the entries that are ready, and wait for the device until at most `keep` are left."""
        _raise_first(self._deliver(keep))

    def _deliver(self, keep: int) -> _Failures:
        """One logger's failure keeps nothing from the others."""
        failures: _Failures = []
        while self._queue:
            entry, pending = self._queue[0]
            copies = [value.read(False) for value in pending]  # poll them all: a device without events counts polls
            if len(self._queue) > keep:
                has_arrived = all(value.read(True) is not None for value in pending)
            else:
                has_arrived = all(copy is not None for copy in copies)
            if not has_arrived:
                break
            self._queue.popleft()
            metrics, step = tree.map_leaves(_read_value, entry) if pending else entry
            for logger in self._loggers:
                try:
                    logger.log_metrics(dict(metrics), step=step)
                except Exception as error:
                    failures.append((logger, error))
        return failures

    def flush(self) -> None:
        """Write everything out. Called at exit."""
        _raise_first(self._flush())

    @contextmanager
    def flushed(self) -> Iterator[None]:
        """Write everything out, and then run a save. A logger's failure is a warning, given once the save is done."""
        failures = {id(logger): (logger, error) for logger, error in reversed(self._flush())}
        yield
        for logger, error in failures.values():
            warn(
                f"The {type(logger).__name__} could not write, so its log may end before this checkpoint, which is not "
                f"affected. {type(error).__name__}: {hide_secrets(str(error))}"
            )

    def _flush(self) -> _Failures:
        # On XLA a value may come from a collective, which runs only once every rank has cut its graph.
        if self._logged_device_tensor:
            self._logged_device_tensor = False
            self.strategy.accelerator.end_step()
        failures = self._deliver(keep=0)
        if self.strategy.is_global_zero:
            for logger in self._loggers:
                try:
                    if hasattr(logger, "save"):
                        logger.save()
                except Exception as error:
                    failures.append((logger, error))
        return failures


class _LoggerLeftBehind:
    """Stands for the loggers in an unpickled Fabric, so that no value is dropped silently."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        raise UsageError("This Fabric was unpickled, and its loggers were left behind. Log through the original.")


def _check_loggers(loggers: list[Any]) -> None:
    for logger in loggers:
        if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
            raise ConfigError(f"{logger!r} is not a logger. Give an object with log_metrics: CSVLogger('logs').")


def _raise_first(failures: _Failures) -> None:
    if failures:
        with errors_without_secrets():
            raise failures[0][1]


def _read_value(_: tree.Path, value: Any) -> Any:
    return value.read(True).item() if isinstance(value, _PendingValue) else value
