"""A logger that fails keeps neither a checkpoint nor another logger from being written."""

import math
import os
import resource
import time
import warnings
from types import SimpleNamespace

import pytest
import torch

from fabric import Fabric
from fabric._core.process import exit_hooks
from fabric._step.gradients.late_checks import LateChecks
from fabric.accelerators import CPUAccelerator
from fabric.loggers import CSVLogger, JSONLogger
from tests_fabric.loggers.test_loggers import lines, table


class FullOnce:
    is_full = True

    def log_metrics(self, metrics, step=None):
        pass

    def save(self):
        if self.is_full:
            raise OSError(28, "No space left on device")


def save_with_a_failing_logger(fabric, folder):
    fabric.log("loss", 1.0, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fabric.checkpoint(folder, {"step": 1}, step=1)
    assert len(lines(fabric.loggers[1].log_dir)) == 1
    fabric.loggers[0].is_full = False
    return fabric.gather([[str(warning.message) for warning in caught]])


def test_a_failing_logger_does_not_block_a_checkpoint(tmp_path):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp_fork", loggers=[FullOnce(), JSONLogger(tmp_path)])
    fabric.loggers[0].is_full = False  # launch() flushes too

    def train(fabric):
        fabric.loggers[0].is_full = True
        return save_with_a_failing_logger(fabric, tmp_path / "run")

    (warning,), others = fabric.launch(train)
    assert "FullOnce could not write" in warning and "No space left" in warning and not others
    assert Fabric(accelerator="cpu").resume(tmp_path / "run", {"step": 0}) == 1


@pytest.mark.parametrize(("kind", "read"), [(CSVLogger, table), (JSONLogger, lines)])
def test_one_odd_row_does_not_spoil_the_rest(kind, read, tmp_path):
    class Unprintable:
        def __str__(self):
            raise ValueError("no text")

    logger = kind(tmp_path)
    logger.log_metrics({"file": os.fsdecode(b"caf\xe9.jpg")})
    with pytest.raises(ValueError, match="no text"):
        logger.log_metrics({"file": Unprintable()})
    logger.log_metrics({"file": "b.jpg"})
    logger.save()
    first, second = read(logger.log_dir)
    assert first["file"].startswith("caf") and second["file"] == "b.jpg"


def test_rows_that_a_full_disk_has_cut_are_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an import under the limit would leave a truncated .pyc
    logger, limits = JSONLogger(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(10):
        logger.log_metrics({"loss": 1}, step)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60, limits[1]))
    try:
        with pytest.raises(OSError):
            logger.save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logger.save()
    assert [row["step"] for row in lines(logger.log_dir)] == list(range(10))


class BehindAStuckCollective(CPUAccelerator):
    """Stands for a device on which only the first copy arrives, and that one late."""

    copies = 0

    def to_host_async(self, tensor):
        self.copies += 1
        due = time.monotonic() + (0.05 if self.copies == 1 else math.inf)

        def read(wait):
            assert not wait, "this would never end"
            return torch.tensor(1.5) if time.monotonic() > due else None

        return read


def test_a_rank_that_has_failed_writes_what_arrives_and_does_not_wait_for_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(exit_hooks, "_tasks", [])
    monkeypatch.setattr(exit_hooks, "_failed", False)
    monkeypatch.setattr("fabric.loggers._log_queue._PATIENCE_AFTER_FAILURE", 0.3)
    fabric = Fabric(accelerator=BehindAStuckCollective(), loggers=CSVLogger(tmp_path))
    for step in range(3):
        fabric.log("loss", torch.empty((), device="meta"), step)
    on_device = SimpleNamespace(accelerator=fabric.accelerator, root_device=torch.device("meta"))
    LateChecks(on_device).add(torch.empty((), device="meta"), pytest.fail)
    exit_hooks.mark_failed()
    exit_hooks.finish()
    assert table(fabric.logger.log_dir) == [{"loss": "1.5", "step": "0"}]
