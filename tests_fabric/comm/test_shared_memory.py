"""What is particular to the shared-memory transport. It also runs in the contract suites and the fault tests."""

import functools
import os
import resource
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
import torch

from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import JOBS, Job, assert_same, on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory is used on Linux alone")


@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
def test_it_sums_in_rank_order(ranks):
    """Sizes lie on both sides of where the method changes, and of the end of a slot."""

    def scenario(fabric):
        for dtype in (torch.float32, torch.float64):
            for size in (1, 241, 4000, 2**18 - 1, 2**18 + 2, 2**19 + 3):
                parts = torch.randn(ranks, size, dtype=dtype, generator=torch.Generator().manual_seed(size)).exp()
                total = fabric.all_reduce(parts[fabric.global_rank].clone(), reduce_op="sum")
                assert_same(total, functools.reduce(torch.add, parts))

    Job(DDPStrategy, ranks).run(scenario)


@on_ranks(["ddp3"])
def test_many_quick_rounds_never_mix(fabric):
    for number in range(1500):
        if number % 97 == fabric.global_rank:
            time.sleep(0.001)
        assert fabric.all_reduce(torch.full((300,), number), reduce_op="sum").unique().tolist() == [3 * number]
        assert fabric.broadcast((number, fabric.global_rank), number % 3) == (number, number % 3)


@on_ranks(["ddp2"])
def test_its_memory_is_private_and_has_no_name(fabric):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink() and "/dev/shm/" in os.readlink(link)]
    assert links
    for link in links:
        assert (link.stat().st_nlink, stat.S_IMODE(link.stat().st_mode)) == (0, 0o600)


@on_ranks(["ddp3"])
def test_a_waiting_rank_sleeps(fabric):
    start = time.process_time()
    if fabric.is_global_zero:
        time.sleep(1)
    fabric.barrier()
    assert time.process_time() - start < 0.25


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("ddp2", "ddp over shared memory, 32-true"),
        ("ddp2-gloo", "over gloo (no shared memory: FABRIC_SHARED_MEMORY=0)"),
    ],
)
def test_the_start_up_line_says_which_is_in_use(name, line, capfd):
    JOBS[name].run(lambda fabric: None)
    assert capfd.readouterr().err.count(line) == 1


def test_gloo_serves_where_there_is_no_room(capfd):
    class Cramped(DDPStrategy):
        def connect(self, cluster):
            sys.dont_write_bytecode = True  # the limit must not cut a module's cache short
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            sys.dont_write_bytecode = True  # an import under the limit could leave a truncated .pyc
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
            return super().connect(cluster)

    assert (
        Job(Cramped, 2).run(lambda fabric: fabric.all_reduce(torch.ones(999), reduce_op="sum").sum().item())
        == [1998] * 2
    )
    assert "over gloo (no shared memory: /dev/shm: File too large)" in capfd.readouterr().err
