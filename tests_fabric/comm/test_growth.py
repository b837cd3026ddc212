"""What a call costs one rank must not grow with the job. Bytes are those that the kernel counts on its sockets.

`python -m tests_fabric.comm.test_growth` prints the table of docs/performance.md.
"""

import os
import socket
import struct
import sys
import threading
import tracemalloc
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fabric._comm.collectives import checks
from fabric.errors import FabricError, MismatchError, OutOfStepError
from fabric.strategies import DDPStrategy
from tests_fabric.helpers.harness import GLOO, JOBS, Job, jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
REPEATS = 4
_BYTES_RECEIVED = struct.Struct("128xQ")  # in `struct tcp_info`


def in_call(work):
    def call(fabric):
        with fabric.strategy.comm.call("save"):
            work(fabric.strategy.comm)

    return call


CALLS = {
    "`barrier`": lambda fabric: fabric.barrier(),
    "`should_stop`, or an item of `in_step`": lambda fabric: fabric.should_stop(),
    "`all_reduce` of one number": lambda fabric: fabric.all_reduce(float(fabric.global_rank)),
    "`broadcast` of a short string": lambda fabric: fabric.broadcast("text"),
    "a stage of a save or load that no rank fails": in_call(lambda comm: comm.run_or_raise_all(list)),
    "sending rank 0 a random state of 5 kB": in_call(lambda comm: comm.gather_object(os.urandom(5000))),
}


def bytes_received():
    """On all of this process's TCP connections, except those to the store."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(link.name))) as connection:
                    if connection.family != socket.AF_UNIX and connection.getpeername()[1] != _store_port():
                        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                        total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def _store_port():
    return int(os.environ["MASTER_PORT"])


@contextmanager
def store_calls():
    """Collect the calls that this thread makes to any store."""
    calls, thread = [], threading.get_ident()

    def counted(name, method):
        def call(*args):
            if threading.get_ident() == thread:
                calls.append(name)
            return method(*args)

        return call

    with ExitStack() as stack:
        for name in ("add", "check", "compare_set", "get", "multi_get", "set", "wait"):
            stack.enter_context(mock.patch.object(dist.Store, name, counted(name, getattr(dist.Store, name))))
        yield calls


def costs(ranks):
    """For each call, the most bytes that any rank but the first receives, and the most store calls that any makes."""

    def scenario(fabric):
        store = dist.TCPStore("127.0.0.1", _store_port())

        def wait_for_all(key):  # through the store, whose bytes are not counted
            if store.add(f"test/{key}", 1) == ranks:
                store.set(f"test/{key}/all", "")
            store.wait([f"test/{key}/all"])

        found = {}
        for name, call in CALLS.items():
            before = bytes_received()
            wait_for_all(f"{name} begins")
            with store_calls() as calls:
                for _ in range(REPEATS):
                    call(fabric)
            wait_for_all(f"{name} has ended")
            found[name] = (bytes_received() - before) / REPEATS, len(calls)
            wait_for_all(f"{name} is counted")
        return found

    results = Job(DDPStrategy, ranks, env=GLOO).run(scenario)
    return {name: (max(own[name][0] for own in results[1:]), max(own[name][1] for own in results)) for name in CALLS}


@pytest.mark.parametrize("ranks", [8, pytest.param(16, marks=pytest.mark.slow)])
def test_a_checked_call_costs_a_rank_the_same_in_a_larger_job(ranks):
    small, large = costs(4), costs(ranks)
    for name in CALLS:
        assert 0 < large[name][0] <= 1.35 * small[name][0], (name, small, large)
        assert large[name][1] == small[name][1] == 0


@jobs(["ddp3", "ddp3-gloo"])
def test_a_broadcast_takes_a_receiver_twice_the_objects_size(job):
    size = 2**24

    def scenario(fabric):
        data = bytes(range(256)) * (size // 256) if fabric.is_global_zero else None
        before = bytes_received()
        tracemalloc.start()
        received = fabric.broadcast(data)
        peak = tracemalloc.get_traced_memory()[1]  # no stop(), which can crash while gloo's thread takes the GIL
        assert received == bytes(range(256)) * (size // 256)
        return peak, bytes_received() - before

    for peak, received in job.run(scenario)[1:]:
        assert size < peak < 2.3 * size and received < 1.01 * size


FOUR_ON_GLOO = Job(DDPStrategy, 4, env=GLOO)


def test_ranks_that_compare_a_summary_get_the_same_results_and_errors():
    def scenario(fabric):
        comm, rank = fabric.strategy.comm, fabric.global_rank
        totals = fabric.all_reduce({"int": rank, "float": 0.5, "half": torch.ones(2).half()}, reduce_op="sum")
        assert (totals["int"], totals["float"], totals["half"].tolist()) == (6, 2, [4, 4])
        assert fabric.all_reduce(torch.nan if rank == 2 else 1.0, reduce_op="max").isnan()
        assert list(fabric.in_step(range(2 + rank))) == [0, 1]
        assert fabric.gather(["x" * 900 * rank]) == ["x" * 900 * r for r in range(4)]
        assert fabric.gather(["same"]) == ["same"] * 4
        with pytest.raises(ZeroDivisionError), comm.call("save"):
            comm.run_or_raise_all(lambda: 1 / (rank - 3))
        with pytest.raises(MismatchError, match=r"rank 3 \(.*\): data is torch.float32 of shape \[2\]"):
            fabric.all_reduce(torch.ones(1 + rank // 3))
        with pytest.raises(OutOfStepError, match=r"rank 0: barrier .*\n  rank 1: broadcast"):
            fabric.broadcast(1) if rank else fabric.barrier()

    FOUR_ON_GLOO.run(scenario)


@pytest.mark.parametrize("other_call", [False, True])
def test_a_summary_that_nobody_waits_for_still_says_what_differs(other_call):
    def scenario(fabric):
        comm = fabric.strategy.comm
        comm.device = torch.device("meta")  # from here on a check does not wait, as on a GPU
        for length in (5, fabric.global_rank // 3, 6):
            if other_call and length == 1:
                fabric.barrier()
            with comm.call("backward"):
                comm.check_same(length, lambda length=length: [f"length is {length}"])
        comm.wait_checks()

    with pytest.raises(FabricError, match="rank 3: barrier" if other_call else r"rank 3 \(.*\): length is 1"):
        FOUR_ON_GLOO.run(scenario)


def test_what_arrives_through_the_store_is_never_a_payload():
    """Payloads are unpickled. The store carries the messages of a check that one rank posts and another waits for."""

    def scenario(fabric):
        comm = fabric.strategy.comm
        with comm.call("save"):
            if fabric.is_global_zero:
                comm.all_gather_object("waits")
            else:  # with the same call and subject, so that the digests agree
                checks.check_same(comm.transport, False, None, lambda: ["posts"])
                comm.wait_checks()

    with pytest.raises(MismatchError, match=r"rank 1 \(.*\): posts"):
        JOBS["ddp2-gloo"].run(scenario)


@pytest.mark.parametrize("job", [JOBS["single"], JOBS["ddp3"], FOUR_ON_GLOO], ids=["single", "ddp3", "ddp4-gloo"])
def test_objects_of_any_size_reach_one_rank_or_all(job):
    def scenario(fabric):
        comm, rank, ranks = fabric.strategy.comm, fabric.global_rank, range(fabric.world_size)
        for length in (0, *range(800, 1030, 7), 2**20 - 20, 2**21 + 1):  # about the ends of a short one, and of a slot
            obj = {"text": "x" * length, "tensor": torch.ones(2)}
            assert fabric.broadcast(obj if rank == ranks[-1] else None, ranks[-1])["text"] == obj["text"]
        with comm.call("save"):
            gathered = comm.gather_object(torch.full((2**17 if rank == 1 else 3,), rank))
            assert [tensor[-1] for tensor in gathered] == (list(ranks) if rank == 0 else [])
            assert comm.distinct_objects(rank // 2) == sorted({r // 2 for r in ranks})

    job.run(scenario)


if __name__ == "__main__":
    by_size = [costs(ranks) for ranks in (4, 8, 16)]
    for name in CALLS:
        print(f"| {name} |", *(f"{found[name][0]:,.0f} |" for found in by_size), f"{by_size[-1][name][1]} |")
