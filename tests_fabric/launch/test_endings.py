"""How a launched job ends: its threads finish, its result arrives, and rank 0's exit is seen."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from fabric.errors import UsageError
from tests_fabric.helpers.harness import assert_same, python, weights
from tests_fabric.launch.test_function import forked


@pytest.mark.parametrize("exits", [False, True])
def test_a_ranks_threads_finish(exits, tmp_path):
    def late(name):
        time.sleep(0.3)
        (tmp_path / name).touch()

    def train(fabric):
        ThreadPoolExecutor(1).submit(late, f"pool {fabric.global_rank}")
        threading.Thread(target=late, args=(f"thread {fabric.global_rank}",), daemon=False).start()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return sys.exit(0) if exits else "done"

    assert forked().launch(train) == (None if exits else "done")
    assert len(list(tmp_path.iterdir())) == 4


def test_a_failure_does_not_wait_for_threads():
    def train(fabric):
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        raise KeyError("failed")

    with pytest.raises(KeyError, match="failed"):
        forked().launch(train)


def test_the_result_outlives_weights_that_cannot_be_copied_back(monkeypatch, tmp_path):
    def train(fabric, models):
        for model in models:
            nn.init.zeros_(model[0].weight)
        resized, grown, emptied, broken, unpicklable, _ = models
        resized[1] = nn.Linear(2, 5)
        grown.append(nn.Linear(2, 2))
        emptied.to("meta")
        broken.register_state_dict_pre_hook(lambda *args: 1 / 0)
        unpicklable.register_state_dict_post_hook(lambda _, entries, *args: entries.update(lock=threading.Lock()))
        return "result"

    models = [nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(6)]
    before = [weights(model) for model in models[:5]]
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="could not be copied back") as caught:
        patch.chdir(tmp_path)
        forked().launch(train, models)
    assert caught.value.result == "result" and str(caught.value).count("copied back") == 5
    assert_same([weights(model) for model in models[:5]], before)
    assert torch.equal(models[5][0].weight, torch.zeros(2, 2))


SCRIPT = """
import os, sys
from fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
fabric.barrier()
if fabric.is_global_zero:
    os.register_at_fork(before=lambda: print("forked"))
    sys.exit(3)
{rest}
print("rank 1 has finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize("rest", ["", "fabric.barrier()"])
def test_the_job_fails_if_rank_0_exits_with_an_error(rest, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(rest=rest))
    result = python("train.py", cwd=tmp_path, timeout=300)
    assert result.returncode == (1 if rest else 3), result.stderr
    assert result.stdout == ("" if rest else "rank 1 has finished\n")


LOGGING = """
import multiprocessing, os, signal, sys, time
from fabric import Fabric
from fabric.loggers import CSVLogger

fabric = Fabric(accelerator="cpu", devices=2, loggers=CSVLogger("logs"))
fabric.launch()
with multiprocessing.get_context("fork").Pool(1) as pool:  # which ends its worker with SIGTERM
    pool.map(abs, [1])
fabric.log("loss", 0.25, step=7)
if sys.argv[1] == "asks":
    fabric.should_stop()
fabric.barrier()
if fabric.is_global_zero:
    os.kill(os.getpid(), signal.SIGTERM)
while sys.argv[1] != "asks" or not fabric.should_stop():
    fabric.barrier()
    time.sleep(0.01)
"""


@pytest.mark.parametrize(("loop", "status"), [("goes on", 143), pytest.param("asks", 0, marks=pytest.mark.slow)])
def test_sigterm_loses_no_row_that_rank_0_has_logged(loop, status, tmp_path):
    (tmp_path / "train.py").write_text(LOGGING)
    result = python("train.py", loop, cwd=tmp_path, timeout=300)
    assert result.returncode == status, result.stderr
    assert "0.25" in next(tmp_path.rglob("metrics.csv")).read_text()


SIGNAL_IN_SHUTDOWN = """
import os, signal
from fabric import Fabric

class SignalsLate:
    def __del__(self, kill=os.kill, pid=os.getpid(), number=signal.SIGTERM):
        kill(pid, number)

fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
fabric.should_stop()
if fabric.is_global_zero:
    os.kill(os.getpid(), signal.SIGTERM)
while not fabric.should_stop():
    pass
freed_in_shutdown = SignalsLate()
"""


@pytest.mark.slow
def test_a_signal_that_reaches_a_rank_as_it_exits_does_not_fail_a_job_that_has_stopped(tmp_path):
    (tmp_path / "train.py").write_text(SIGNAL_IN_SHUTDOWN)
    result = python("train.py", cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
