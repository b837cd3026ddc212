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
import atexit, os, sys, tempfile, time
from fabric import Fabric

def main():
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    fabric.barrier()
    if fabric.is_global_zero:
        global kept, log
        kept, log = tempfile.NamedTemporaryFile(dir="."), open("log", "w")
        log.write("once")
        atexit.register(lambda: print("still there:", os.path.exists(kept.name)) or log.close())
        return {status}
    time.sleep({seconds})
    print("rank 1 has finished")

{ending}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(main())", 3), ("raise SystemExit(main())", "'no data'"), ("sys.exit(main())", 0)]
)
def test_rank_0_exits_while_another_rank_is_busy(ending, status, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(status=status, seconds=600 if status else 3, ending=ending))
    result = python("train.py", cwd=tmp_path, timeout=300)
    assert result.returncode == (1 if isinstance(status, str) else status), result.stderr
    assert ("rank 1 has finished" in result.stdout) == (status == 0)
    assert result.stdout.count("still there") == result.stdout.count("still there: True") == 1
    assert (tmp_path / "log").read_text() == "once"
