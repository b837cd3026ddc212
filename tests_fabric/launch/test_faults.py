"""However a job was launched and whatever goes wrong, it ends soon, leaves nothing, and says why."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests_fabric.helpers.processes import PYTHON, RUN, SCRIPTS, SLACK

pytest_plugins = ["tests_fabric.helpers.processes"]
WAYS = {"run": ([*RUN, "--devices", 2], "ddp"), "launch": (PYTHON, "ddp")}
WAYS |= {"fork": (PYTHON, "ddp_fork"), "spawn": (PYTHON, "ddp_spawn")}
CAUSES = {
    "raise": "ZeroDivisionError: the first cause",
    "kill rank": "rank 1 was killed by SIGKILL",
    "kill parent": "the process that started it was killed",
    "SIGINT": "stopped by SIGINT",
    "SIGTERM": "stopped by SIGTERM",
}
QUICK = {
    ("fork", "shared memory", "SIGINT"),
    ("fork", "gloo", "raise"),
    ("launch", "shared memory", "kill rank"),
    ("run", "shared memory", "SIGTERM"),
    ("run", "shared memory", "kill parent"),
}


def cases():
    for way in WAYS:
        for transport in ("shared memory", "gloo"):
            for fault in CAUSES:
                quick = (way, transport, fault) in QUICK
                yield pytest.param(way, transport, fault, marks=[] if quick else [pytest.mark.slow])


def shared_files(pids):
    return {name for pid in pids for name in re.findall(r"/dev/shm/\S+", Path(f"/proc/{pid}/maps").read_text())}


@pytest.mark.parametrize(("way", "transport", "fault"), list(cases()))
def test_a_fault_ends_the_job(place, way, transport, fault, record_property):
    command, strategy = WAYS[way]
    job = place.start(*command, SCRIPTS / "endless.py", strategy, 2, FABRIC_SHARED_MEMORY=str(int(transport != "gloo")))
    pids = place.rank_pids(2)
    files = shared_files(pids)
    assert f"ddp over {transport}" in job.output

    start = time.monotonic()
    if fault == "raise":
        place.write("raise", "")
    elif fault == "SIGINT":
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    else:
        os.kill(pids[1] if fault == "kill rank" else job.pid, signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
    job.fails(10 * SLACK)
    place.empties()
    record_property("seconds", time.monotonic() - start)

    assert CAUSES[fault] in job.tail(), job.output
    assert not [name for name in files if os.path.exists(name)]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "fork"])
def test_losing_the_rank_that_serves_the_store_is_the_cause_among_three(place, way):
    command = [*RUN, "--devices", 3] if way == "run" else PYTHON
    job = place.start(*command, SCRIPTS / "endless.py", WAYS[way][1], 3)
    os.kill(place.rank_pids(3)[0], signal.SIGSEGV)
    assert "rank 0 was killed by SIGSEGV" in job.fails(10 * SLACK), job.output
    place.empties()


@pytest.mark.slow
def test_a_failure_among_ranks_that_the_script_started_under_fabric_run_is_passed_up(place):
    job = place.start(*RUN, SCRIPTS / "endless.py", "ddp", 2)
    os.kill(place.rank_pids(2)[1], signal.SIGKILL)
    assert job.wait(10 * SLACK) == 137
    assert "rank 1 was killed by SIGKILL" in job.tail(1), job.output
    place.empties()


# The command does not care whether a script uses torch, and those below start at once.

STUCK = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
print("ready")
sum(range(10**15))  # holds the interpreter's lock, so no thread of this process can help
"""


def test_ranks_that_hold_the_interpreters_lock_do_not_outlive_the_command(place):
    job = place.start(*RUN, "--devices", 2, place.write("stuck.py", STUCK)).says("ready", 2)
    os.kill(job.pid, signal.SIGKILL)
    place.empties()


def test_a_second_ctrl_c_forces_the_end(place):
    job = place.start(*RUN, "--devices", 2, place.write("stuck.py", STUCK)).says("ready", 2)
    os.killpg(job.pid, signal.SIGINT)
    job.says("press Ctrl-C again")
    assert len(place.pids()) >= 3
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(10 * SLACK) == 130
    place.empties()


def test_ranks_are_killed_after_the_grace_period(place):
    job = place.start(*RUN, "--devices", 2, "--grace-period", 0.5, place.write("stuck.py", STUCK)).says("ready", 2)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(10 * SLACK) == 143
    assert "rank(s) [0, 1] had to be killed (see --grace-period)" in job.tail(1)
    place.empties()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with status 3"),
        ("os._exit(4)", 4, "rank 1 exited with status 4"),
        ("sys.exit('no data')", 1, "rank 1 exited: no data"),
        ("{}['key']", 1, "rank 1 failed at ends.py:3 with KeyError: 'key'"),
        ("os.kill(os.getpid(), 40)", 168, "rank 1 was killed by signal 40"),
    ],
)
def test_the_last_line_and_the_status_are_the_first_failures(place, ending, status, cause):
    script = f"import os, sys, time\nif os.environ['RANK'] == '1':\n    {ending}\ntime.sleep(1000)"
    job = place.start(*RUN, "--devices", 3, place.write("ends.py", script))
    assert job.wait() == status
    assert job.tail(1) == f"fabric: {cause}"
    place.empties()


@pytest.mark.parametrize(("allowed", "status"), [(1, 7), (2, 0)])
def test_all_ranks_are_restarted_up_to_the_limit(place, allowed, status):
    script = """
    import os, sys
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
    print(f"attempt {attempt} rank {rank}")
    sys.exit(7 if rank == "1" and attempt < "2" else 0)
    """
    job = place.start(*RUN, "--devices", 2, "--max-restarts", allowed, place.write("flaky.py", script))
    assert job.wait() == status
    assert re.findall(r"attempt (\d) rank 1", job.output) == [str(attempt) for attempt in range(allowed + 1)]
    assert f"restart {allowed} of {allowed}" in job.output


def test_a_signal_is_not_answered_with_a_restart(place):
    script = place.write("waits.py", "import time\nprint('ready')\ntime.sleep(1000)")
    job = place.start(*RUN, "--devices", 2, "--max-restarts", 5, script).says("ready", 2)
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait(10 * SLACK) == 143
    assert "restart" not in job.output


@pytest.mark.slow
def test_under_launch_rank_zero_may_take_its_time_over_ctrl_c_until_a_second(place):
    script = """
    import time
    from fabric import Fabric
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    try:
        print("ready", flush=True)
        time.sleep(1000)
    except KeyboardInterrupt:
        if fabric.is_global_zero:
            time.sleep(6)
            print("saved", flush=True)
            while True:
                try:
                    time.sleep(1000)
                except KeyboardInterrupt:
                    pass
    """
    job = place.start(*PYTHON, place.write("slow.py", script)).says("ready", 2)
    os.killpg(job.pid, signal.SIGINT)
    job.says("saved")
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(10 * SLACK) == 130
    place.empties()


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["", "sys.excepthook = lambda *_: None"])
def test_under_launch_rank_zeros_own_error_is_the_cause(place, hook):
    script = f"""
    import sys
    from fabric import Fabric
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    {hook}
    assert fabric.global_rank, "the first cause"
    fabric.barrier()
    """
    job = place.start(*PYTHON, place.write("fails.py", script))
    job.fails()
    assert job.tail(1) == "fabric: rank 0 failed at fails.py:6 with AssertionError: the first cause", job.output
    place.empties()
