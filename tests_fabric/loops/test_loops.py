from dataclasses import fields

import pytest

from tests_fabric.loops import runner
from tests_fabric.loops.loop import Loop, draw
from tests_fabric.loops.runner import JOB_NAMES, TURNS, run
from tests_fabric.loops.training import Training

pytestmark = pytest.mark.cpu_only("the loops run on the CPU")

QUICK = {"single": 40, "ddp2": 16, "ddp3-flat": 5, "ddp2-find-unused": 5, "zero2": 10, "slowmo2-joined": 5}
QUICK |= {"fsdp2": 6, "fsdp2-unsharded": 3, "tp2": 3}
"""How many loops each job runs in `make test`."""


def assert_no_fault(loops, job):
    outcomes = run(loops, job)
    faults = [f"{outcome}\n{outcome.trace}" for outcome in outcomes if outcome.verdict == "fault"]
    assert not faults, "\n".join(faults)
    assert any(outcome.verdict == "equal" for outcome in outcomes)


def loops_for(job, count):
    """Each job gets other seeds, so that together they try more loops."""
    first = 1000 * JOB_NAMES.index(job)
    return [draw(seed) for seed in range(first, first + count)]


@pytest.mark.parametrize("job", QUICK)
def test_a_few_loops_match_plain_pytorch_or_are_refused(job):
    assert_no_fault(loops_for(job, QUICK[job]), job)


FOUND = {
    "single": [
        Loop(precision="16-true", optimizer="schedule_free"),
        Loop(precision="16-true", second_optimizer="not_set_up", clear_by="data_zero_"),
        Loop(optimizer="closure", micro_batches=2, clear_before="next_step", loader="side_pass", stop_after=6),
        *map(draw, (328, 489, 743)),
        Loop(optimizer="closure", no_sync="all", counts="unequal"),
        Loop(second_optimizer="not_set_up", micro_batches=2, no_sync="all", counts="unequal", clear_by="model_zeros"),
    ],
    "ddp3-gloo": [draw(288), draw(350), Loop(second_optimizer="not_set_up", no_sync="all")],
    "fsdp3": [
        Loop(second_optimizer="head", counts="unequal", clear_by="data_zero_", discards_a_pass=True),
        Loop(optimizer="global_norm", change="add_layer"),
        Loop(penalty="weights", backwards=2),
        Loop(penalty="weights", extra_forward="no_grad", extra_forward_before="backward"),
        Loop(change="replace_parameter"),
        Loop(optimizer="fused_adamw", outside_parameter=True, clear_by="optimizer_zeros"),
        Loop(change="freeze", clear_by="model_zeros", clear_before="backward"),
    ],
    "fsdp2-unsharded": [
        Loop(micro_batches=3, no_sync="all_but_last", penalty="weights"),
        Loop(),
        Loop(micro_batches=2, no_sync="all_but_last", edit="halve", edits_each_micro_batch=True),
    ],
    "tp2": [Loop(layout="nested", optimizer="closure", penalty="weights"), Loop(penalty="gradient")],
}
"""Loops that have shown a fault."""


@pytest.mark.parametrize("job", FOUND)
def test_loops_that_once_failed(job):
    assert_no_fault(FOUND[job], job)


@pytest.mark.slow
@pytest.mark.parametrize("job", JOB_NAMES)
def test_more_loops_match_plain_pytorch_or_are_refused(job):
    quick = QUICK.get(job, 0)
    assert_no_fault(loops_for(job, quick + 4 * TURNS[job])[quick:], job)


def test_every_value_of_every_feature_is_drawn_and_a_loop_prints_as_itself():
    loops = [draw(seed) for seed in range(500)]
    for item in fields(Loop)[1:]:
        assert {getattr(loop, item.name) for loop in loops} == {item.default, *item.metadata["others"]}
    assert all(eval(repr(loop)) == loop for loop in loops[:20])


@pytest.mark.parametrize("precision", runner.TOLERANCES)
def test_a_lost_micro_batch_is_a_fault_within_every_tolerance(precision, monkeypatch):
    class Forgetful(Training):
        def backward(self, loss, count):
            self.clear()
            super().backward(loss, count)

    monkeypatch.setattr(runner, "Training", Forgetful)
    (outcome,) = run([Loop(precision=precision, micro_batches=2)], "single")
    assert outcome.verdict == "fault" and "the weights are off" in outcome.cause


def test_a_raw_error_on_one_rank_is_a_fault_and_the_next_loop_still_runs(monkeypatch):
    class Broken(Training):
        def update(self):
            if self.rank == 1 and self.loop.seed == 0:
                raise KeyError("on one rank")
            super().update()

    monkeypatch.setattr(runner, "Training", Broken)
    broken, sound = run([Loop(seed=0), Loop(seed=1)], "ddp2")
    assert (broken.verdict, broken.cause) == ("fault", "a raw error: KeyError: 'on one rank'")
    assert sound.verdict == "equal"
