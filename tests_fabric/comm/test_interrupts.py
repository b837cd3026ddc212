"""Ctrl-C ends all ranks at one place, and no exception in a wait ever leads to a wrong result."""

import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric.errors import MismatchError, OutOfStepError, UsageError
from tests_fabric.helpers.harness import JOBS, assert_same, jobs

TRANSPORTS = ["ddp3", "ddp3-gloo"]


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts a background command with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def signal_after(seconds, number=signal.SIGINT):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()


def total(fabric, value):
    return fabric.all_reduce(float(value), reduce_op="sum").item()


class Training:
    def __init__(self, fabric):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.fabric = fabric
        self.model, self.optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.loader = fabric.setup_dataloaders(DataLoader(torch.randn(60, 4), batch_size=2, shuffle=True))
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "loader")} | {"step": 0}

    def run(self, steps, signal_at=None, delay=0):
        while self.state["step"] < steps:
            for batch in self.loader:
                self.optimizer.zero_grad()
                self.fabric.backward(self.model(batch).square().mean())
                self.optimizer.step()
                self.scheduler.step()
                self.state["step"] += 1
                if self.state["step"] == steps:
                    return
                if self.state["step"] == signal_at:
                    signal_after(delay)


@pytest.mark.slow
@jobs([*TRANSPORTS, "zero2", "fsdp2"])
def test_a_save_after_ctrl_c_resumes_to_the_weights_of_an_undisturbed_run(job, tmp_path):
    def interrupted(fabric):
        training, delays = Training(fabric), random.Random(fabric.global_rank)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                # The ranks get the signal in different steps.
                training.run(10**9, signal_at=training.state["step"] + 2, delay=delays.uniform(0, 0.03))
            fabric.save(tmp_path / "last", training.state)
            fabric.load(tmp_path / "last", training.state)
        training.run(training.state["step"] + 2)
        return training.state["step"], fabric.full_state_dict(training.model)

    def undisturbed(fabric, steps):
        training = Training(fabric)
        training.run(steps)
        return fabric.full_state_dict(training.model)

    steps, weights = job.run(interrupted)[0]
    assert_same(weights, job.run(undisturbed, steps)[0])


def test_ctrl_c_reaches_a_rank_that_waits_inside_torch():
    def scenario(fabric):
        training = Training(fabric)
        training.run(2)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                if fabric.is_global_zero:
                    time.sleep(0.06)  # by then the others wait in DDP's backward pass, where no handler runs
                    signal.raise_signal(signal.SIGINT)
                else:
                    signal_after(0.03)
                training.run(10**9)
            assert total(fabric, training.state["step"]) == 3 * training.state["step"]

    JOBS["ddp3-gloo"].run(scenario)


@jobs(TRANSPORTS)
def test_ranks_that_do_not_train_stop_between_the_same_two_calls(job):
    def scenario(fabric):
        delays = random.Random(fabric.global_rank)
        for _ in range(5):
            fabric.barrier()
            with pytest.raises(KeyboardInterrupt):
                signal_after(delays.uniform(0, 0.03))
                while True:
                    total(fabric, 100)
            assert total(fabric, 1) == 3
        with pytest.raises(KeyboardInterrupt):
            signal_after(0.05)
            time.sleep(1000)
        assert total(fabric, 1) == 3

    job.run(scenario)


@pytest.mark.slow
@jobs(["ddp2"])
def test_ctrl_c_for_one_rank_is_raised_once_its_call_has_ended(job):
    def scenario(fabric):
        if fabric.is_global_zero:
            signal_after(0.1)
            with pytest.raises(KeyboardInterrupt):
                total(fabric, 100)
        else:
            time.sleep(0.5)
            assert total(fabric, 100) == 200
        return total(fabric, 1)

    assert job.run(scenario) == [2, 2]


@pytest.mark.slow
def test_ctrl_c_is_not_held_for_ever_by_a_rank_that_never_comes(tmp_path):
    def scenario(fabric):
        fabric.barrier()
        if fabric.is_global_zero:
            with pytest.raises(KeyboardInterrupt):
                signal_after(0.2)
                fabric.barrier()
            (tmp_path / "raised").touch()
        while not (tmp_path / "raised").exists():
            time.sleep(0.05)

    Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(scenario)


def test_ctrl_c_ends_a_rank_that_goes_on_alone():
    def scenario(fabric):
        if not fabric.is_global_zero:
            while not fabric.strategy.comm.watchdog.monitor._store.store.check(["finished"]):
                time.sleep(0.05)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)

    Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(scenario)


@pytest.mark.slow
def test_ranks_that_make_no_call_for_long_after_ctrl_c_still_stop_together(tmp_path):
    def scenario(fabric):
        training = Training(fabric)
        training.run(2)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            time.sleep(9 + fabric.global_rank)  # as a long generate() would
            while True:
                total(fabric, 1)
        fabric.save(tmp_path / "last", training.state)

    JOBS["ddp2"].run(scenario)


def _raise_timeout(*_):
    raise TimeoutError


@jobs(["ddp2", "ddp2-gloo"])
@pytest.mark.parametrize("cause", ["second Ctrl-C", "own handler", "call in a handler"])
def test_after_any_exception_in_a_wait_later_calls_raise(job, cause, tmp_path):
    def scenario(fabric):
        total(fabric, 100), total(fabric, 100)
        if not fabric.is_global_zero:
            while not (tmp_path / "done").exists():
                time.sleep(0.02)
            return
        if cause == "second Ctrl-C":
            signal_after(0.1), signal_after(0.5)
        else:
            signal.signal(signal.SIGUSR2, _raise_timeout if cause == "own handler" else lambda *_: fabric.barrier())
            signal_after(0.2, signal.SIGUSR2)
        with pytest.raises((KeyboardInterrupt, TimeoutError, UsageError)):
            total(fabric, 100)
        for call in (lambda: total(fabric, 1), fabric.barrier, lambda: fabric.save(tmp_path / "last", {})):
            with pytest.raises(OutOfStepError, match=r"rank 0 has left all_reduce at \S+test_interrupts.py:\d+ half"):
                call()
        (tmp_path / "done").touch()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in job.env.items():
            patch.setenv(name, value)
        Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(scenario)


@jobs(["ddp2", "ddp2-gloo"])
def test_a_call_that_one_rank_has_left_between_two_exchanges_is_not_paired_with_its_next(job):
    def scenario(fabric):
        comm = fabric.strategy.comm
        with suppress(TimeoutError), comm.call("save"):
            comm.all_gather_object("first")
            if fabric.is_global_zero:
                raise TimeoutError
            comm.all_gather_object("second")
        with comm.call("save"):
            comm.all_gather_object("first")

    with pytest.raises(OutOfStepError, match="different points of save"):
        job.run(scenario)


class SignalledSGD(torch.optim.Optimizer):
    """Gets signals after it has updated its first parameter."""

    def __init__(self, parameters, signals):
        super().__init__(parameters, {})
        self.signals = signals

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.fill_(7)
            while self.signals:
                signal.raise_signal(self.signals.pop())


def _interrupted_step(fabric, signals):
    model = nn.Linear(2, 2)
    model, optimizer = fabric.setup(model, SignalledSGD(model.parameters(), signals))
    fabric.backward(model(torch.ones(2)).sum())
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    return {"model": model}


@jobs(["single", "ddp2"])
def test_a_first_ctrl_c_lets_the_step_end(job, tmp_path):
    job.run(lambda fabric: fabric.save(tmp_path / "last", _interrupted_step(fabric, [signal.SIGINT])))
    assert all((tensor == 7).all() for tensor in torch.load(tmp_path / "last")["model"].values())


@jobs(["single", "ddp2"])
def test_a_step_that_a_second_ctrl_c_has_ended_is_not_saved(job, tmp_path):
    with pytest.raises(UsageError, match=r"SignalledSGD.step\(\) half-way"):
        job.run(lambda fabric: fabric.save(tmp_path / "last", _interrupted_step(fabric, [signal.SIGINT] * 2)))
    assert not (tmp_path / "last").exists()


@jobs(["ddp2", "fsdp2"])
def test_a_step_that_only_some_ranks_have_taken_is_not_saved(job, tmp_path):
    def scenario(fabric):
        training = Training(fabric)
        training.run(1)
        if fabric.is_global_zero:  # as the undoing of a failed load may
            training.optimizer.load_state_dict(training.optimizer.state_dict())
        fabric.save(tmp_path / "last", training.state)
        fabric.backward(training.model(torch.ones(4)).sum())
        if fabric.is_global_zero:
            training.optimizer.step()
        with pytest.raises(MismatchError, match=r"2 step\(s\) on one rank and 1 on another"):
            fabric.save(tmp_path / "last", training.state)
        fabric.load(tmp_path / "last", training.state)
        fabric.save(tmp_path / "last", training.state)

    job.run(scenario)


def test_in_one_process_ctrl_c_is_held_only_by_backward_and_a_scripts_handler_is_left_alone():
    fabric = Fabric(accelerator="cpu")
    model = fabric.setup(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    model[1].weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fabric.backward(model(torch.ones(2)).sum())
    assert model[0].weight.grad is not None
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append(model[0].weight.grad))
    model.zero_grad()
    fabric.backward(model(torch.ones(2)).sum())
    assert seen == [None]


@pytest.mark.slow
def test_a_compiled_step_leaves_no_hold_behind():
    fabric = Fabric(accelerator="cpu")
    model = nn.Linear(2, 1, bias=False)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    before = model.weight.detach().clone()

    @torch.compile(backend="eager")
    def step(batch):
        optimizer.zero_grad()
        fabric.backward(model(batch).sum())
        optimizer.step()

    for _ in range(3):
        step(torch.ones(2))
    torch.testing.assert_close(model.weight.detach(), before - 3)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_ctrl_c_takes_no_other_signal_no_descriptor_and_no_thread_of_its_own():
    def scenario(fabric):
        others = [number for number in signal.valid_signals() if number != signal.SIGINT]
        before = list(map(signal.getsignal, others))
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert list(map(signal.getsignal, others)) == before and signal.set_wakeup_fd(-1) == -1
        return [thread.name for thread in threading.enumerate() if "interrupt" in thread.name]

    assert JOBS["ddp2"].run(scenario) == [[], []]


def test_a_process_that_a_rank_forks_has_pythons_own_handler():
    def scenario(fabric):
        if (child := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        return os.waitpid(child, 0)[1]

    assert JOBS["ddp2"].run(scenario) == [0, 0]
