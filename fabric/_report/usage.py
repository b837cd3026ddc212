"""Measuring how each rank has spent its time since the last report."""

from dataclasses import dataclass
from functools import partial

from fabric._core.process.spans import Measurement
from fabric._core.process.timeline import Activity
from fabric.strategies import Strategy


@dataclass(frozen=True)
class Usage:
    """One rank's part of a report. The four shares add up to 1."""

    seconds: float
    data: float
    """The share of the time in which it waited for a batch."""
    compute: float
    waiting: float
    """The share in which it communicated, or waited for other ranks."""
    saving: float
    batches: int
    """How many batches its set-up loaders gave."""
    peak_memory: int | None
    """In bytes, or None if the device does not say."""


def gather_usage(strategy: Strategy) -> list[Usage]:
    """End the measurement under way and begin the next. Returns every rank's usage, or none at the first call."""
    comm, recorder = strategy.comm, strategy.comm.timeline.recorder()
    with comm.call("report"):
        strategy.accelerator.wait(strategy.root_device)
        comm.barrier()  # a rank that gets here early has waited for the others too
        measurement, recorder.measurement = recorder.measurement, None
        usages = [] if measurement is None else comm.all_gather_object(_finish(measurement, strategy))
    recorder.measurement = Measurement(partial(strategy.accelerator.record_event, strategy.root_device))
    return usages


def _finish(measurement: Measurement, strategy: Strategy) -> Usage:
    end = measurement.record_event()
    strategy.accelerator.wait(strategy.root_device)
    measurement.read_events()
    spent = measurement.seconds
    seconds = measurement.start.elapsed_time(end) / 1000 - spent[Activity.LOADING]  # a load is no part of a step
    data, waiting, saving = (
        spent[activity] / seconds if seconds > 0 else 0.0
        for activity in (Activity.DATA, Activity.RANKS, Activity.SAVING)
    )
    return Usage(
        seconds=seconds,
        data=data,
        compute=max(0.0, 1 - data - waiting - saving),
        waiting=waiting,
        saving=saving,
        batches=measurement.batches,
        peak_memory=strategy.accelerator.peak_memory(strategy.root_device),
    )
