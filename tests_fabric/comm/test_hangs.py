"""A rank that hangs is named, with its stack, wherever the others wait for it. Slow work is left alone."""

import os
import re
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch

from fabric import Fabric
from fabric._checkpoint.sharded import folder as sharded_folder
from fabric._comm.watchdog import error_texts
from fabric._comm.watchdog.call_log import Call
from fabric.errors import RankFailedError
from fabric.strategies import DDPStrategy, FSDPStrategy
from tests_fabric.helpers.harness import GLOO, Job
from tests_fabric.helpers.processes import RUN

pytest_plugins = ["tests_fabric.helpers.processes"]
TIMEOUT = timedelta(seconds=3)
STACK = r"rank 1 is at:\n(    .*\n)*    \S*test_hangs.py:\d+ in stuck_upload: time.sleep\(seconds\)"
CALLS = {
    "checkpoint": lambda fabric, model, folder: fabric.checkpoint(folder, {"model": model}, step=1),
    "resume": lambda fabric, model, folder: fabric.resume(folder, {"model": model}),
    "save_pretrained": lambda fabric, model, folder: fabric.save_pretrained(folder, model),
    "backward": lambda fabric, model, folder: fabric.backward(model(torch.ones(2)).sum()),
}


def stuck_upload(seconds=1000):
    time.sleep(seconds)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("call", "strategy", "env"),
    [
        slow("checkpoint", DDPStrategy, {}),
        ("backward", DDPStrategy, GLOO),  # a wait inside torch
        slow("resume", FSDPStrategy, GLOO),
        slow("save_pretrained", DDPStrategy, {}),
    ],
)
def test_the_error_shows_where_the_missing_rank_is(call, strategy, env, tmp_path):
    def scenario(fabric):
        model = fabric.setup(torch.nn.Linear(2, 2))
        if fabric.global_rank == 1:
            stuck_upload()
        CALLS[call](fabric, model, tmp_path)

    with pytest.raises(RankFailedError, match=rf"waited 3 s in {call} at .* for rank\(s\) \[1\], .*\n  {STACK}"):
        Job(partial(strategy, timeout=TIMEOUT), 3, env=env).run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "says"), [(1, "rank 1 did not answer"), (0, "store, usually served by rank 0")])
def test_a_rank_that_cannot_answer_ends_the_wait_too(rank, says):
    def scenario(fabric):
        fabric.barrier()
        if fabric.global_rank == rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        fabric.barrier()

    with pytest.raises(RankFailedError, match=says):
        Job(partial(DDPStrategy, timeout=TIMEOUT), 2).run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "env", "says"),
    [
        (1, {}, r"rank\(s\) \[1\], which got there but did not finish.\n  rank 1 did not answer"),
        (0, GLOO, "store, usually served by rank 0"),
    ],
    ids=["another rank", "rank 0"],
)
def test_a_rank_that_is_stopped_in_the_middle_of_a_save_ends_the_wait(rank, env, says, tmp_path):
    def scenario(fabric):
        def keep(name, value):
            if fabric.global_rank == rank:
                os.kill(os.getpid(), signal.SIGSTOP)
            return True

        fabric.save(tmp_path / "last", {"values": {"a": 1}}, filter={"values": keep})

    with pytest.raises(RankFailedError, match=f"waited 3 s in save .*{says}"):
        Job(partial(DDPStrategy, timeout=TIMEOUT), 2, env=env).run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["future", "next save", "exit"])
def test_a_rank_that_is_stopped_in_a_background_save_ends_the_wait(then, tmp_path, monkeypatch):
    def stop(*_):
        time.sleep(1)  # for the loop to get where it waits
        os.kill(os.getpid(), signal.SIGSTOP)

    def scenario(fabric):
        if fabric.global_rank == 1:
            monkeypatch.setattr(sharded_folder, "_write_shards", stop)
        future = fabric.save(tmp_path / "last", {"a": 1}, blocking=False)
        if then == "future":
            future.result()
        elif then == "next save":
            fabric.save(tmp_path / "last", {"a": 2})

    with pytest.raises(RankFailedError, match=r"waited 3 s in save .*\[1\], which got there but did not finish"):
        Job(partial(FSDPStrategy, timeout=TIMEOUT), 3).run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", [False, True], ids=["the loop waits", "the loop goes on"])
def test_a_slow_background_save_outlasts_the_timeout(goes_on, tmp_path, monkeypatch):
    write_shards = sharded_folder._write_shards

    def write_slowly(place, plan, rank, like):
        stuck_upload(6 * rank)
        return write_shards(place, plan, rank, like)

    def scenario(fabric):
        future = fabric.save(tmp_path / "last", {"a": 1}, blocking=False)
        while goes_on and fabric.all_reduce(int(not future.done()), reduce_op="max"):
            time.sleep(0.05)
        future.result()
        assert fabric.load(tmp_path / "last") == {"a": 1}

    monkeypatch.setattr(sharded_folder, "_write_shards", write_slowly)
    Job(partial(FSDPStrategy, timeout=TIMEOUT), 2).run(scenario)


@pytest.mark.slow
def test_a_slow_save_and_a_rank_that_outlasts_the_others_get_a_warning_each_and_finish(tmp_path, capfd):
    class SlowToSave:
        def __init__(self, seconds):
            self.seconds = seconds

        def state_dict(self):
            stuck_upload(self.seconds)
            return {}

        def load_state_dict(self, _):
            pass

    def scenario(fabric):
        fabric.save(tmp_path / "last", {"slow": SlowToSave(5.5 * fabric.global_rank)})  # only through heartbeats
        stuck_upload(6.5 * fabric.global_rank)
        (tmp_path / f"done{fabric.global_rank}").touch()

    Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(start_method="fork", timeout=TIMEOUT)).launch(scenario)
    assert {path.name for path in tmp_path.iterdir()} == {"last", "done0", "done1"}
    output = capfd.readouterr().err
    assert re.search(rf"rank 1 has been in save at .* for 3 s.*\n  {STACK}", output), output
    assert re.search(rf"rank 1 is still running 3 s after another rank has finished.*\n  {STACK}", output), output
    assert output.count(" is at:") == 2


@pytest.mark.slow
def test_a_restart_answers_a_hang(place):
    script = """
    import datetime, os, time
    from fabric import Fabric
    from fabric.strategies import DDPStrategy
    fabric = Fabric(strategy=DDPStrategy(timeout=datetime.timedelta(seconds=3)))
    step = fabric.resume("run", {}) or 0
    if fabric.global_rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(1000)
    fabric.checkpoint("run", {"a": 1}, step=step + 1)
    """
    job = place.start(
        *RUN, "--accelerator", "cpu", "--devices", 2, "--max-restarts", 1, place.write("hangs.py", script)
    )
    assert re.search(r"hangs.py:7 in <module>: time.sleep\(1000\)\n.*\n.*restart 1 of 1", job.succeeds()), job.output


def test_ranks_with_one_stack_are_shown_together_and_the_odd_one_first():
    stacks = [(rank, ["a.py:1 in f"]) for rank in range(1, 4)] + [(4, ["b.py:2 in g"])]
    lines = str(error_texts.timed_out(0, 3, Call(1, "save", ("a.py", 9), 3), error_texts.Missing(stacks))).splitlines()
    assert lines[1:-1] == [
        "  rank 4 is at:",
        "    b.py:2 in g",
        "  each of the ranks [1, 2, 3] is at:",
        "    a.py:1 in f",
    ]
