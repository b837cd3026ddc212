"""What the errors about other ranks say: every rank's line, who is missing, and advice that fits the calls."""

import re
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from fabric import Fabric
from fabric._comm.watchdog import error_texts
from fabric._comm.watchdog.watchdog import CollectiveWatchdog
from fabric.errors import MismatchError, OutOfStepError, RankFailedError, UsageError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import GLOO, Job, jobs, on_ranks

SAME_STEPS = "must take the same number of steps"


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["backward", "finished"], SAME_STEPS),
        (["optimizer.step", "finished", "running"], SAME_STEPS),
        (["backward", "all_reduce"], "must call all_reduce at the same step. If the ranks have unequal"),
        (["backward", "optimizer.step"], "same backward passes and optimizer steps"),
        (["model.generate", "barrier"], "A sharded model communicates in model.generate()"),
        (["model.generate", "forward"], "A sharded model communicates in model.generate()"),
        (["forward", "barrier"], "A sharded model communicates in forward"),
        (["forward", "backward"], "A sharded model communicates in forward"),
        (["buffer broadcast", "barrier"], "buffers are broadcast"),
        (["forward", "save"], "must call fabric.save()"),
        (["barrier", "gather"], "same calls in the same order"),
    ],
)
def test_the_advice_fits_the_calls(names, advice):
    last_line = str(error_texts.out_of_step([(name, "train.py:1") for name in names])).splitlines()[-1]
    assert advice in last_line
    assert (SAME_STEPS in last_line) == (advice == SAME_STEPS)


def test_a_conflict_that_is_found_at_exit_is_raised():
    """On a device a rank with one step too many is not held up by it, and gets as far as its exit."""
    store = dist.HashStore()
    short, long = (CollectiveWatchdog(store, rank, range(2)) for rank in range(2))
    short.state.eager = long.state.eager = False
    for watchdog, steps in ((short, 2), (long, 3)):
        for _ in range(steps):
            with watchdog.call("backward"):
                pass
    short.close()
    with pytest.raises(OutOfStepError, match=r"rank 0: finished +after backward at .*\n +rank 1: backward +\S+\.py"):
        long.close()


def test_a_rank_whose_working_directory_has_gone_can_still_say_where_it_is(tmp_path, monkeypatch):
    store = dist.HashStore()
    watchdog = CollectiveWatchdog(store, 0, range(2))
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with watchdog.call("barrier"):
        pass
    watchdog.close()
    assert b"test_errors.py" in store.get("status/0")


@pytest.mark.slow
@pytest.mark.parametrize("extra", [0, 1])
def test_a_collective_that_is_only_queued_is_found_when_its_rank_exits(extra, monkeypatch):
    def scenario(fabric):
        comm = fabric.strategy.comm
        comm.device, comm.watchdog.state.eager = torch.device("meta"), False  # from here on nothing waits, as with NCCL
        if fabric.global_rank == extra:
            time.sleep(0.5)  # by then the other has gone, unless it serves the store
            with comm.call("all_reduce"):
                comm.check_same(None, list)

    monkeypatch.setenv("FABRIC_SHARED_MEMORY", "0")
    with pytest.raises(OutOfStepError, match=rf"rank {extra}: all_reduce +\S*test_errors.py:\d+") as caught:
        Fabric(accelerator="cpu", devices=2, strategy="ddp_fork").launch(scenario)
    assert f"rank {1 - extra}: finished" in str(caught.value)


@jobs(["cuda-ddp3", "npu-ddp3"])
def test_a_collective_on_a_device_against_calls_on_the_host_names_every_line(job):
    def scenario(fabric):
        if fabric.global_rank == 0:
            fabric.all_reduce(torch.ones(1, device=fabric.device))
        elif fabric.global_rank == 1:
            fabric.broadcast("x" * 5000, src=1)  # too long for one round
        fabric.barrier()

    with pytest.raises(OutOfStepError) as caught:
        job.run(scenario)
    found = re.findall(r"rank \d: (\w+) +\S*test_errors.py:\d+", str(caught.value))
    assert found == ["all_reduce", "broadcast", "barrier"]


@pytest.mark.slow
@pytest.mark.parametrize("first_use", [True, False])
def test_a_subgroup_times_out_and_names_the_missing_rank(first_use):
    def scenario(fabric):
        group = dist.new_group([1, 2, 3])
        if fabric.global_rank and not first_use:
            fabric.all_reduce(1, group=group)
        time.sleep(1000 * (fabric.global_rank in (0, 2)))
        fabric.all_reduce(1, group=group)

    with pytest.raises(RankFailedError, match=r"rank [13] has waited 3 s in .*test_errors.py:\d+ for rank\(s\) \[2\]"):
        Job(partial(DDPStrategy, timeout=timedelta(seconds=3)), 4).run(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, GLOO], ids=["shared memory", "gloo"])
def test_a_timeout_names_the_missing_rank(env):
    def scenario(fabric):
        time.sleep(1000 * (fabric.global_rank == 1))
        fabric.barrier()

    with pytest.raises(RankFailedError, match=r"in barrier at .* for rank\(s\) \[1\]"):
        Job(partial(DDPStrategy, timeout=timedelta(seconds=3)), 3, env=env).run(scenario)


@jobs(["ddp3", "cuda-ddp3"])
def test_a_check_shows_what_differs_and_its_own_advice(job):
    def scenario(fabric):
        comm, lines = fabric.strategy.comm, ["width is 4", f"length is {fabric.global_rank // 2}"]
        with comm.call("setup"):
            comm.check_same(lines, lambda: lines, advice="Make them equal.")
        comm.wait_checks()

    with pytest.raises(MismatchError, match=r"rank 2 \(.*\): length is 1\nMake them equal.$"):
        job.run(scenario)


@on_ranks(["single", "ddp2"])
def test_an_operation_in_the_place_of_the_group_is_refused(fabric):
    for op in ("sum", dist.ReduceOp.SUM):
        with pytest.raises(UsageError, match="reduce_op="):
            fabric.all_reduce(1, op)


@on_ranks(["single"])
def test_a_list_of_ranks_in_the_place_of_the_group_is_refused(fabric):
    with pytest.raises(UsageError, match=r"group=\[0\] is not a process group.*new_group"):
        fabric.all_reduce(1.0, group=[0])
