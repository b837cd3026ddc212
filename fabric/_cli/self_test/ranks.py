"""The script of the ranks: it runs a group's trials in turn. An error ends it, since it may have spoilt the device."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from fabric._cli.self_test.progress import Outcome, Progress
from fabric._cli.self_test.training import plain_run, run_trial
from fabric._cli.self_test.trials import SINGLE, Group, Trial
from fabric._core.config.optional import is_installed
from fabric._precision.float8 import convert_linear_layers
from fabric.accelerators import accelerator_named
from fabric.errors import ConfigError
from fabric.fabric import Fabric
from fabric.strategies import SlowMoStrategy, Strategy, strategy_named


def main(group: Group, folder: Path) -> None:
    """Write each trial's outcome to the folder's `Progress`."""
    progress, is_first_rank = Progress(folder), os.environ["RANK"] == "0"
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on
    if group.accelerator != "xla":  # whose replicas start with each trial
        _start_up(group)
    for number, trial in enumerate(group.trials):
        if is_first_rank:
            progress.write("the launch")
        if reason := _reason_to_skip(group, trial.precision):
            outcome: Any = Outcome("skipped", reason)
        else:
            outcome = _fabric(group, trial).launch(run_trial, len(group.devices), folder / f"trial{number}", progress)
        if is_first_rank:
            progress.write(outcome)


def _start_up(group: Group) -> None:
    """Do what all trials need, so that it is not timed with the first, and so that its failure is reported once."""
    fabric = _fabric(group, Trial(SINGLE if len(group.devices) == 1 else "ddp", "32-true"))
    fabric.launch()
    plain_run(len(group.devices))
    fabric.all_reduce(torch.ones(1024, device=fabric.device)).cpu()


def _reason_to_skip(group: Group, precision: str) -> str | None:
    accelerator = accelerator_named(group.accelerator)
    if precision == "64-true" and not accelerator.supports_float64:
        return f"{accelerator.name} is not known to have float64."
    if precision == "fp8-mixed" and not is_installed("torchao"):
        return "torchao is not installed."
    try:
        accelerator.check_precision(precision)
        if precision == "fp8-mixed":
            convert_linear_layers(torch.nn.Linear(16, 16), accelerator.name)
    except ConfigError as error:
        return str(error)
    return None


def _fabric(group: Group, trial: Trial) -> Fabric:
    precision: Any = trial.precision
    devices = len(group.devices) if group.accelerator == "cpu" else group.devices
    return Fabric(accelerator=group.accelerator, devices=devices, strategy=_strategy(group, trial), precision=precision)


def _strategy(group: Group, trial: Trial) -> Strategy | str:
    if trial.strategy == SINGLE:
        return "auto"
    if trial.strategy == "slowmo":  # with all ranks in one group and no slow momentum, it is plain data parallelism
        strategy: Strategy = SlowMoStrategy(period=2, momentum=0, nprocs_per_node=len(group.devices))
    else:
        strategy = strategy_named(trial.strategy, accelerator_named(group.accelerator), len(group.devices), None)
    if group.accelerator != "cpu" and len(set(group.devices)) < len(group.devices):  # NCCL refuses to share a GPU
        strategy.process_group_backend = "gloo"
    return strategy


if __name__ == "__main__":
    accelerator, devices, trials = json.loads(sys.argv[1])
    main(Group(accelerator, tuple(devices), tuple(Trial(*trial) for trial in trials)), Path(sys.argv[2]))
