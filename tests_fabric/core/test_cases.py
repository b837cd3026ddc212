"""Cases that share their ranks still pass and fail one by one."""

import os

import pytest

from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import JOBS


def _fail_on_the_last_rank(fabric, name):
    assert name != "fails" or fabric.is_global_zero, "on purpose"
    return name, fabric.global_rank, os.getpid()


def test_a_failure_belongs_to_its_case_and_the_next_gets_new_ranks():
    first, second, failing, last = cases(["first", "second", "fails", "last"]).args[1]

    def run(case):
        return case.run(JOBS["ddp2"], _fail_on_the_last_rank)

    pids = [pid for *_, pid in run(first)]
    assert run(second) == [("second", rank, pid) for rank, pid in enumerate(pids)]
    with pytest.raises(AssertionError, match="on purpose"):
        run(failing)
    assert [(name, pid in pids) for name, _, pid in run(last)] == [("last", False)] * 2
