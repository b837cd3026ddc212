"""The commands for a machine with one GPU: choosing the tests, keeping to the time, and the benchmark's failures."""

import sys

import pytest

from benchmarks.gpu import with_most_peers
from benchmarks.timing import Row
from tests_fabric import one_gpu
from tests_fabric.helpers.harness import python
from tests_fabric.helpers.selection import command_asks_for_gpus


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-m", "cuda"], True),
        (["-q", "-mcuda"], True),
        (["-m", "cuda and not slow"], True),
        (["-m", "slow and (npu or cuda)"], True),
        (["--on-gpus", "-m", "not (cuda or slow)"], True),
        (["-m", "not cuda"], False),
        (["-m", "not (cuda or slow)"], False),
        (["-m", "cuda and"], False),
        (["-n", "2", "tests_fabric/accelerators/test_cuda.py"], False),
    ],
)
def test_the_gpu_is_left_in_sight_for_any_expression_that_asks_for_it(arguments, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest", *arguments])
    assert command_asks_for_gpus() == expected


@pytest.mark.slow
def test_asking_for_the_gpu_tests_with_no_gpu_is_an_error():
    done = python("-m", "pytest", "-m", "cuda and not slow", __file__, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "needs a GPU, but torch finds none" in done.stderr


def test_a_stage_that_fails_or_hangs_does_not_stop_the_next(monkeypatch, capfd):
    monkeypatch.setattr(one_gpu, "SECONDS_TO_STOP", 0.1)
    hangs = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    stages = [("hangs", hangs, 0.01), ("fails", "raise SystemExit(3)", 1), ("passes", "", 1)]
    assert not one_gpu.run_all([one_gpu.Stage(name, ["-c", code], end) for name, code, end in stages], seconds=100)
    summary = [line.partition(" s  ")[2] for line in capfd.readouterr().out.splitlines()[-3:]]
    assert summary == ["hangs: FAILED: out of time", "fails: FAILED with status 3", "passes: ok"]


def test_the_gpu_benchmark_prints_a_row_without_the_peer_that_fails(capsys):
    def step(peers):
        if "broken" in peers:
            raise RuntimeError("no")
        return Row("work", "raw torch", 1.0, dict.fromkeys(peers, 2.0)), []

    row, _ = with_most_peers("work", step, ["broken", "sound"])
    assert row.ratios == {"sound": 2.0}
    assert capsys.readouterr().out.splitlines()[-2:] == ["work: FAILED with broken: RuntimeError('no')", str(row)]
