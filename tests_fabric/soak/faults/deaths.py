"""Ranks that die or end early."""

import signal
import sys
import threading
import time

import pytest
import torch

from fabric.errors import RankFailedError, UsageError
from tests_fabric.soak.faults.kinds import kind, on_ranks, signal_after
from tests_fabric.soak.training import Training, are_right


@on_ranks(may_end_with=[RankFailedError])
def kill(attempt, training):
    if attempt.is_victim(training):
        attempt.struck()
        signal_after(attempt.chance.uniform(0, 0.05), signal.SIGKILL)
    training.train(4)
    time.sleep(1000)


@kind
def exception(attempt):
    def strike(attempt, training):
        if attempt.is_victim(training):
            raise ZeroDivisionError
        training.train(2)

    try:
        attempt.launch(strike)
    except ZeroDivisionError:
        attempt.struck()


@on_ranks(may_end_with=[SystemExit, RankFailedError])
def exit_of_rank_zero(attempt, training):
    if training.fabric.is_global_zero:
        attempt.struck()
        sys.exit(3)
    time.sleep(1000)


@kind
def other_number_of_ranks(attempt):
    """A machine is lost or joins: the job dies, and goes on with other ranks at the same global batch."""
    kill(attempt)
    attempt.trial.change_ranks(5 - attempt.setting.ranks)


@kind
def thread_that_outlives_the_function(attempt):
    def strike(attempt, training):
        if attempt.is_victim(training):
            threading.Timer(0.2, attempt.struck).start()

    attempt.launch(strike)


@kind
def weights_that_cannot_be_copied_back(attempt):
    def replace_a_layer(fabric, module):
        training = Training(fabric, attempt.setting, attempt.folder)
        training.resume()
        training.train(1)
        module[0] = torch.nn.Linear(3, 3)
        # A state dict in the result would show that the caller does not rely on `module`.
        return training.step, list(fabric.full_state_dict(training.model).items())

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match="could not be copied back") as caught:
        patch.chdir(attempt.folder)
        attempt.setting.fabric().launch(replace_a_layer, torch.nn.Sequential(torch.nn.Linear(2, 2)))
    attempt.struck()
    step, weights = caught.value.result
    if not are_right(dict(weights), step):
        attempt.findings.add("wrong weights", "in the result of launch()")
