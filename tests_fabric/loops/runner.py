"""Running many loops in one launch of the ranks, and judging each run.

Each rank writes its report of each run to a file, so the reports outlive a launch that fails. After an error the ranks
go on only if all of them have raised it. Otherwise they are out of step: the error ends the launch, as it would end a
user's job, and a new launch takes the remaining loops.
"""

import faulthandler
import functools
import multiprocessing
import pickle
import sys
import tempfile
import threading
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fabric import Fabric
from fabric.errors import FabricError
from tests_fabric.helpers.harness import JOBS
from tests_fabric.loops import refusals
from tests_fabric.loops.loop import Loop
from tests_fabric.loops.plain import PlainTraining
from tests_fabric.loops.training import TRUE_DTYPES, Training

TURNS = {
    "single": 7,
    "ddp2": 7,
    "ddp3-gloo": 2,
    "ddp3-flat": 3,
    "ddp2-find-unused": 4,
    "zero2": 5,
    "zero3": 2,
    "slowmo2-joined": 3,
    "fsdp2": 5,
    "fsdp3": 1,
    "fsdp2-unsharded": 2,
    "hybrid2x2": 1,
    "tp2": 3,
    "tp2x2": 1,
}
"""The jobs, each with its number of turns when they share loops out. The slow ones have fewer."""
JOB_NAMES = tuple(TURNS)
TOLERANCES = {
    "32-true": 1e-4,
    "64-true": 1e-4,
    "16-mixed": 5e-3,
    "16-true": 1e-2,
    "bf16-mixed": 4e-2,
    "bf16-true": 8e-2,
}
"""The relative error of each gradient norm, and that of the weights as a share of the distance that they have moved.

Weights that are stored in 16 bits are rounded at every step, so they may be off by their dtype's epsilon as well.
"""
HANG_SECONDS = 60
LOOPS_PER_LAUNCH = 100
"""Each Fabric's process groups last as long as its process."""


@dataclass
class Report:
    """What one rank has seen of one run."""

    weights: torch.Tensor | None = None
    norms: list = field(default_factory=list)
    diverged: list = field(default_factory=list)
    resumed_weights: torch.Tensor | None = None
    error: str | None = None
    is_fabric_error: bool = False
    trace: str = ""


@dataclass(frozen=True)
class Outcome:
    loop: Loop
    job: str
    verdict: str
    """One of "equal", "refused" and "fault"."""
    cause: str = ""
    trace: str = ""

    def __str__(self):
        return f"{self.job}: {self.loop}\n    {self.verdict}: {self.cause}"


def run(loops, job):
    """The outcome of each loop under the job of that name."""
    outcomes = []
    while remaining := loops[len(outcomes) :][:LOOPS_PER_LAUNCH]:
        for loop, reports in zip(remaining, _launch(remaining, job), strict=False):
            outcomes.append(_judge(loop, job, reports))
    return outcomes


def shrink(outcome):
    """The outcome of a loop that still has a fault, and has none without any one of its features."""
    while True:
        before = outcome
        for name in outcome.loop.features():
            (trial,) = run([outcome.loop.without(name)], outcome.job)
            if trial.verdict == "fault":
                outcome = trial
        if outcome.loop == before.loop:
            return outcome


def _launch(loops, name):
    """The ranks' reports for the first loops: for all of them, or up to the one that ended the launch."""
    job, ended_by = JOBS[name], None
    with tempfile.TemporaryDirectory() as folder:
        try:
            job.run(_run_on_rank, job, loops, Path(folder), multiprocessing.Barrier(job.ranks))
        except Exception as error:
            ended_by = _report_of_error(error)
        found = []
        for number in range(len(loops)):
            reports = [pickle.loads(path.read_bytes()) for path in Path(folder).glob(f"{number}-*.report")]
            if len(reports) < job.ranks:
                return [*found, [ended_by]]
            found.append(reports)
    if ended_by:
        found[-1] = [ended_by]
    return found


def _run_on_rank(launcher, job, loops, folder, all_have_raised):
    for number, loop in enumerate(loops):
        if job.strategy is not None:  # a rank that hangs prints its stack and exits, which ends the launch
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                report = _train(job, loop, folder / f"{number}.ckpt")
        except Exception as error:
            try:
                all_have_raised.wait(timeout=1)
            except threading.BrokenBarrierError:
                raise error from error.__cause__
            report = _report_of_error(error)
        (folder / f"{number}-{launcher.global_rank}.report").write_bytes(pickle.dumps(report))
        launcher.barrier()


def _report_of_error(error):
    trace = "".join(traceback.format_exception(error))
    is_fabric_error = isinstance(error, FabricError | UserWarning)
    return Report(error=f"{type(error).__name__}: {error}", is_fabric_error=is_fabric_error, trace=trace)


def _train(job, loop, checkpoint):
    training = Training(_new_fabric(job, loop), loop)
    training.train(checkpoint)
    diverged = [name for model in training.models for name in training.fabric.diverged_parameters(model)]
    report = Report(training.weights(), training.norms, diverged)
    if loop.stop_after:
        resumed = Training(_new_fabric(job, loop), loop)
        resumed.resume(checkpoint)
        resumed.train()
        report.resumed_weights = resumed.weights()
    return report


def _new_fabric(job, loop):
    strategy = "auto" if job.strategy is None else job.strategy()
    fabric = Fabric(accelerator="cpu", devices=job.ranks, strategy=strategy, precision=loop.precision)
    fabric.launch()
    return fabric


@functools.cache
def _reference(loop):
    """Plain PyTorch's report, and how far its training has moved the weights."""
    training = PlainTraining(loop)
    start = {parameter: parameter.detach().clone() for parameter in training.parameters()}
    training.train()
    moves = [(parameter.detach() - value).flatten() for parameter, value in start.items()]
    return Report(training.weights(), training.norms), torch.cat(moves).norm().item()


def _judge(loop, job, reports):
    failed = [report for report in reports if report.error]
    for report in failed:
        if not (report.is_fabric_error and refusals.allowed_cause(loop, job, report.error)):
            kind = "a refusal that is not allowed" if report.is_fabric_error else "a raw error"
            return Outcome(loop, job, "fault", f"{kind}: {report.error}", report.trace)
    if failed:
        return Outcome(loop, job, "refused", refusals.allowed_cause(loop, job, failed[0].error))
    difference = _difference(loop, reports)
    return Outcome(loop, job, "fault", difference) if difference else Outcome(loop, job, "equal")


def _difference(loop, reports):
    """What is wrong with the numbers of a run that has finished, if anything."""
    (expected, distance), tolerance = _reference(loop), TOLERANCES[loop.precision]
    rounding = torch.finfo(TRUE_DTYPES.get(loop.precision, torch.float32)).eps * expected.weights.norm().item()
    for report in reports:
        if report.weights.shape != expected.weights.shape:
            return "the model has other parameters than in plain PyTorch"
        error = (report.weights - expected.weights).norm().item()
        if not error <= tolerance * distance + rounding:
            return f"the weights are off by {error / distance:.2g} of the distance that they have moved"
        if not torch.allclose(torch.tensor(report.norms), torch.tensor(expected.norms), rtol=tolerance, atol=0):
            return f"the gradient norms are {report.norms}, not {expected.norms}"
        if report.diverged or not torch.equal(report.weights, reports[0].weights):
            return f"the ranks' weights differ, and diverged_parameters gives {report.diverged}"
        if loop.stop_after and not torch.equal(report.weights, report.resumed_weights):
            return f"the resumed run is off by {(report.weights - report.resumed_weights).abs().max():.2g}"
    return None
