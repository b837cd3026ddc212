"""Ranks that cannot go on are named, with call, file and line. Ranks that can are left alone."""

import linecache
import re
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fabric import Fabric
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric.errors import OutOfStepError, RankFailedError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import GLOO, JOBS, Job, jobs, lm_loss, tiny_lm, token_batches
from tests_fabric.helpers.processes import PYTHON, RUN, SLACK, until

pytest_plugins = ["tests_fabric.helpers.processes"]
TRANSPORTS = ["ddp3", "ddp3-gloo"]
LONG_ENOUGH = 4  # seconds, after which a waiting rank has asked about the others several times


def trainer(fabric):
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1))

    def step():
        optimizer.zero_grad()
        loss = lm_loss(model, *token_batches(1)[0])
        fabric.backward(loss)
        optimizer.step()

    step()
    return model, step


def calls_named(job, scenario, *args):
    """Each rank's call, and the text of the line that the error gives for it."""
    start = time.monotonic()
    with pytest.raises(OutOfStepError) as caught:
        job.run(scenario, *args)
    assert time.monotonic() - start < 15 * SLACK
    found = re.findall(r"  rank (\d): (\S+) +.*?(\S+\.py):(\d+)", str(caught.value))
    assert [int(rank) for rank, *_ in found] == list(range(job.ranks)), caught.value
    return [(call, linecache.getline(file, int(line)).strip()) for _, call, file, line in found]


@jobs([*TRANSPORTS, "ddp3-flat", "zero3", "fsdp3"])
def test_one_extra_batch(job):
    def scenario(fabric):
        _, step = trainer(fabric)
        if fabric.global_rank == 1:
            step()
        fabric.barrier()

    first, second, third = calls_named(job, scenario)
    assert first == third == ("barrier", "fabric.barrier()")
    assert second == ("backward", "fabric.backward(loss)") or (second[0] == "forward" and "model(" in second[1])


@jobs([*TRANSPORTS, "fsdp3"])
def test_different_collectives(job):
    def scenario(fabric):
        if fabric.global_rank == 0:
            fabric.all_reduce(torch.ones(5000))
        elif fabric.global_rank == 1:
            fabric.broadcast(1)
        else:
            fabric.all_gather(1)

    assert calls_named(job, scenario) == [
        ("all_reduce", "fabric.all_reduce(torch.ones(5000))"),
        ("broadcast", "fabric.broadcast(1)"),
        ("all_gather", "fabric.all_gather(1)"),
    ]


@jobs([*TRANSPORTS, "fsdp3"])
def test_a_save_on_rank_zero_alone(job, tmp_path):
    def scenario(fabric):
        model, step = trainer(fabric)
        if fabric.is_global_zero:
            fabric.save(tmp_path / "model", {"model": model})
        step()

    first, *others = calls_named(job, scenario)
    assert first == ("save", 'fabric.save(tmp_path / "model", {"model": model})')
    assert {call for call, _ in others} in ({"backward"}, {"forward"})
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
@jobs([*TRANSPORTS, "fsdp3"])
@pytest.mark.parametrize("early", [0, 2])
def test_a_rank_that_returns_early(job, early):
    def scenario(fabric):
        _, step = trainer(fabric)
        fabric.barrier()
        if fabric.global_rank != early:
            step()

    # Not through `job.run`, which gathers the results and so would itself be the early rank's next call.
    job = _WithoutGather(job.strategy, job.ranks, env=job.env)
    calls = calls_named(job, scenario)
    assert calls.pop(early) == ("finished", "fabric.barrier()")
    assert {call for call, _ in calls} in ({"backward"}, {"forward"})


@pytest.mark.slow
@jobs(TRANSPORTS)
def test_a_first_rank_that_returned_long_ago_is_still_named(job, monkeypatch):
    def scenario(fabric):
        if fabric.global_rank:
            time.sleep(2)
            fabric.barrier()

    monkeypatch.setattr("fabric._comm.watchdog.monitor._LINGER", 0)  # so its store has gone by then
    with pytest.raises(RuntimeError) as caught:
        _WithoutGather(job.strategy, job.ranks, env=job.env).run(scenario)
    told = f"{caught.value} {caught.value.__cause__}"
    assert "Rank(s) [0] ended without an error" in told and "test_out_of_step.py:" in told


class _WithoutGather(Job):
    def run(self, scenario):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.env.items():
                patch.setenv(name, value)
            Fabric(accelerator="cpu", devices=self.ranks, strategy=self.strategy(start_method="fork")).launch(scenario)


def test_evaluating_a_sharded_model_on_rank_zero_alone():
    def scenario(fabric):
        model, step = trainer(fabric)
        if fabric.is_global_zero:
            with torch.no_grad():
                model(torch.zeros(1, 5, dtype=torch.long))
        step()

    assert [call for call, _ in calls_named(JOBS["fsdp2"], scenario)] == ["forward", "backward"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [[*RUN, "--devices", 2], PYTHON])
def test_a_script_whose_first_rank_ends_early_says_so_last(place, command):
    script = """
    from fabric import Fabric
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    for _ in range(1 + fabric.global_rank):
        fabric.all_reduce(1)
    """
    job = place.start(*command, place.write("train.py", script))
    last = job.fails()
    assert re.search(r"rank 0: finished +after all_reduce at train.py:5\n +rank 1: all_reduce +train.py:5", last), last
    assert "Traceback" not in job.output


@pytest.mark.slow
@jobs(TRANSPORTS)
@pytest.mark.parametrize("seconds", [LONG_ENOUGH, 30])
def test_a_slow_rank_is_no_alarm(job, seconds):
    def scenario(fabric):
        _, step = trainer(fabric)
        time.sleep(seconds * (fabric.global_rank == 1))
        step()
        return fabric.all_reduce(1, reduce_op="sum").item()

    assert job.run(scenario) == [3, 3, 3]


@pytest.mark.slow
@jobs(TRANSPORTS)
def test_subgroups_and_the_users_own_calls_are_no_alarm(job):
    def scenario(fabric):
        pair, total = dist.new_group([0, 1]), torch.ones(())
        if fabric.global_rank < 2:  # meanwhile rank 2 waits in the barrier
            time.sleep(LONG_ENOUGH / 2 * fabric.global_rank)
            fabric.all_reduce(total, group=pair, reduce_op="sum")
            time.sleep(LONG_ENOUGH / 2 * fabric.global_rank)
            dist.all_reduce(total, group=pair)
        fabric.barrier()
        dist.all_reduce(total)
        return fabric.all_reduce(total).item()

    assert job.run(scenario) == [9, 9, 9]


@pytest.mark.slow
@jobs(TRANSPORTS)
def test_a_rank_may_go_on_alone_after_the_others_have_finished(job, tmp_path):
    def scenario(fabric):
        fabric.barrier()
        if fabric.global_rank == 1:
            time.sleep(LONG_ENOUGH)
            (tmp_path / "done").touch()

    _WithoutGather(job.strategy, job.ranks, env=job.env).run(scenario)
    assert (tmp_path / "done").exists()


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, GLOO], ids=["shared memory", "gloo"])
def test_rank_zero_first_outlasts_the_timeout_that_ends_any_other_wait(env, tmp_path):
    def scenario(fabric):
        with fabric.rank_zero_first():
            if fabric.is_global_zero:
                time.sleep(5)
                (tmp_path / "data").touch()
            assert (tmp_path / "data").exists()
        (tmp_path / f"passed{fabric.global_rank}").touch()
        time.sleep(1000 * fabric.is_global_zero)
        fabric.barrier()

    job = Job(partial(DDPStrategy, timeout=timedelta(seconds=3)), 2, env=env)
    with pytest.raises(RankFailedError, match=r"rank 1 has waited 3 s in barrier at .*test_out_of_step.py"):
        job.run(scenario)
    assert len(list(tmp_path.glob("passed*"))) == 2


@pytest.mark.slow
def test_nothing_is_sent_while_all_is_well_and_little_when_a_rank_waits():
    store = dist.HashStore()
    watch = CollectiveWatchdog(store, 0, range(1000))
    try:
        start = time.monotonic()
        while time.monotonic() - start < 2.5:
            with watch.call("backward"):
                pass
            time.sleep(0.01)
        assert store.num_keys() == 0
        with watch.call("barrier"):
            while not store.num_keys():
                time.sleep(0.1)
            time.sleep(1)
        assert store.num_keys() == 3  # its record, its claim and its position
    finally:
        watch.stop()


@pytest.mark.slow
def test_ranks_whose_calls_return_before_the_device_makes_them_are_compared_afterwards(monkeypatch):
    verdicts, store = [], dist.HashStore()
    monkeypatch.setattr("fabric._core.process.exit_hooks.die", verdicts.append)
    watches = [CollectiveWatchdog(store, rank, range(2)) for rank in range(2)]
    for watch, names in zip(watches, [("backward", "all_reduce", "backward"), ("backward", "backward")], strict=True):
        watch.state.eager = False
        for name in names:
            with watch.call(name):
                pass
    until(lambda: len(verdicts) == 2)
    assert re.search(r"rank 0: all_reduce .*\n +rank 1: backward ", str(verdicts[0]))


def _an_extra_batch_on_the_gpu(fabric):
    model = fabric.setup(tiny_lm())
    for _ in range(1 + fabric.global_rank):
        fabric.backward(lm_loss(model, *fabric.to_device(token_batches(1)[0])))
    fabric.barrier()


@jobs(["cuda-gloo2"])
def test_a_backward_pass_on_a_gpu_has_its_line(job):
    first, second = calls_named(job, _an_extra_batch_on_the_gpu)
    assert (first[0], second[0]) == ("barrier", "backward") and second[1].startswith("fabric.backward(")
