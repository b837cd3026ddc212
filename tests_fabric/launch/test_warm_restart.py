"""A restart forks the ranks from a process that has made their imports, and the script cannot tell.

That the weights come out the same is tested by `test_chaos`. Most scripts here import a stand-in for a slow package,
and no torch, so that they start at once.
"""

import json
import os
import re
import signal

import pytest

from tests_fabric.helpers.processes import RUN

pytest_plugins = ["tests_fabric.helpers.processes"]
READY = "ready for a warm restart"
HEAVY = """
import os
IMPORTED_BY = os.getpid()
SETTING = os.environ.get("SETTING")
COPIES = dict(os.environ), list(os.environ.items())  # as fsspec and tqdm make
{more}
"""
SCRIPT = """
import json, os, random, sys, time
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
assert "SETTING" not in os.environ
{before}
import heavy
from fabric._launch.start.rank_process import end_of_imports
end_of_imports()
seen = dict(rank=rank, attempt=attempt, pid=os.getpid(), warm=heavy.IMPORTED_BY != os.getpid(), setting=heavy.SETTING)
seen.update(draw=random.random(), args=sys.argv[1:], path=sys.path[0])
{after}
print(json.dumps(seen))
time.sleep(1000)
"""


def start(place, *options, before="", after="", more=""):
    place.write("heavy.py", HEAVY.format(more=more))
    place.write("train.py", SCRIPT.format(before=before, after=after))
    words = ["--devices", 2, "--max-restarts", 3, "--preload", "heavy", *options, "train.py", "x"]
    return place.start(*RUN, *words, FABRIC_LOG_LEVEL="DEBUG")


def ranks_of(job, attempt):
    job.says(f'"attempt": "{attempt}"', 2)
    seen = [json.loads(line) for line in job.output.splitlines() if line.startswith("{")]
    return sorted((one for one in seen if one["attempt"] == str(attempt)), key=lambda one: one["rank"])


def server(job):
    return int(re.findall(rf"{READY}, from process (\d+)", job.output)[-1])


def restart(job, attempt=1):
    os.kill(ranks_of(job, attempt - 1)[1]["pid"], signal.SIGKILL)
    return ranks_of(job, attempt)


@pytest.mark.slow
def test_torch_is_preloaded_with_the_scripts_variables_and_each_rank_draws_its_own_numbers(place):
    before = "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'\nimport numpy, torch"
    after = "seen.update(threads=torch.get_num_threads(), torch=torch.rand(1).item(), numpy=numpy.random.rand())"
    job = start(place, before=before, after=after).says(READY)
    cold, warm = ranks_of(job, 0), restart(job)
    assert [one["warm"] for one in cold + warm] == [False, False, True, True]
    for same in ("threads", "args", "path"):
        assert warm[0][same] == warm[1][same] == cold[0][same]
    for generator in ("draw", "torch", "numpy"):
        assert warm[0][generator] != warm[1][generator]
    assert all(one["warm"] for one in restart(job, 2))
    assert job.output.count("rank 1 was killed by SIGKILL") == 2
    os.kill(job.pid, signal.SIGKILL)
    place.empties()


@pytest.mark.slow
def test_a_forked_rank_is_a_main_process_with_what_its_imports_have_set(place):
    more = "os.environ.setdefault('FROM_IMPORT', 'set')"
    after = (
        "import multiprocessing as mp\n"
        "seen['rest'] = [mp.get_start_method(allow_none=True), mp.parent_process(), mp.current_process().name]\n"
        "seen['rest'] += [os.environ['FROM_IMPORT'], sys.stdin.fileno(), os.environ['FABRIC_JOB_START']]"
    )
    job = start(place, more=more, after=after).says(READY)
    assert [(one["warm"], one["rest"]) for one in restart(job)] == [(True, ranks_of(job, 0)[0]["rest"])] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ({"before": "os.environ['SETTING'] = rank"}, "the ranks set different environment variables"),
        ({"more": "int(os.environ['LOCAL_RANK'])"}, "importing heavy in advance fails with ValueError"),
        ({"more": "import random; random.seed(3)"}, "an import seeds a random generator"),
        ({"more": "import signal; signal.signal(signal.SIGUSR1, print)"}, "an import sets a signal handler"),
        ({"more": "import threading; threading.Timer(1000, int).start()"}, "an import starts a thread"),
    ],
    ids=["variables", "rank", "seed", "handler", "thread"],
)
def test_restarts_are_cold_where_a_fork_would_differ(place, code, reason):
    job = start(place, **code).says(f"restarts will be cold, because {reason}")
    assert not any(one["warm"] for one in restart(job))


@pytest.mark.slow
def test_what_the_script_imports_after_its_launch_is_preloaded_too(place):
    for number in range(60):
        place.write(f"lazy/part{number}.py", "import os\nIMPORTED_BY = os.getpid()")
    after = (
        "while not os.path.exists('go'): time.sleep(0.02)\n"
        "parts = [__import__(f'lazy.part{number}', fromlist=['_']) for number in range(60)]\n"
        "seen['lazy'] = parts[0].IMPORTED_BY != os.getpid()"
    )
    job = start(place, "--preload", "lazy", after=after).says(READY)
    first = server(job)
    place.write("go", "")
    job.says(READY, 2)
    assert first not in place.pids() and [one["lazy"] for one in restart(job)] == [True, True]


@pytest.mark.slow
def test_a_script_that_sets_another_value_after_the_restart_starts_cold(place):
    job = start(place, before="os.environ['SETTING'] = attempt").says(READY)
    assert [(one["warm"], one["setting"]) for one in restart(job)] == [(False, "1")] * 2
    job.says("restarts will be cold, because the script sets other environment variables")


@pytest.mark.slow
def test_a_job_outlives_its_fork_server(place):
    job = start(place).says(READY)
    os.kill(server(job), signal.SIGKILL)
    job.says("restarts will be cold, because the fork server has ended")
    assert not any(one["warm"] for one in restart(job))


@pytest.mark.slow
def test_forked_ranks_can_save_when_a_scheduler_signals_every_process(place):
    before = (
        "import signal\ndef save(*_):\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1); print('saved'); sys.exit()\n"
        "if attempt == '1': signal.signal(signal.SIGTERM, save)"
    )
    job = start(place, before=before).says(READY)
    assert all(one["warm"] for one in restart(job))
    place.signal_all(signal.SIGTERM)
    assert job.succeeds().count("saved") == 2
    place.empties()


@pytest.mark.slow
def test_a_forked_rank_ends_as_a_python_program_does(place):
    after = (
        "import atexit; atexit.register(print, 'exit handler', attempt)\n"
        "heavy.file = open(f'log{attempt}{rank}', 'w'); heavy.file.write('kept')\n"
        "if attempt == '1': print(json.dumps(seen)); sys.exit()"
    )
    job = start(place, after=after).says(READY)
    assert all(one["warm"] for one in restart(job))
    assert job.succeeds().count("exit handler 1") == 2 and (place.folder / "log10").read_text() == "kept"
    place.empties()


def test_a_forked_rank_that_fails_says_why_and_its_open_files_are_written(place):
    after = (
        "class Closer:\n    def __del__(self): print('finalized on rank', os.environ['RANK'])\ncloser = Closer()\n"
        "file = open(f'log{attempt}{rank}', 'w'); file.write('kept'); assert (attempt, rank) != ('1', '0'), 'why'"
    )
    job = start(place, after=after).says(READY)
    os.kill(ranks_of(job, 0)[1]["pid"], signal.SIGKILL)
    job.says("restart 2 of 3")
    assert re.search(r"rank 0 failed at train.py:\d+ with AssertionError: why", job.output)
    assert (place.folder / "log10").read_text() == "kept"
    assert "finalized on rank 0" in job.output


def test_it_can_be_turned_off(place):
    job = start(place, "--no-warm-restart")
    assert not any(one["warm"] for one in restart(job))
    assert READY not in job.output
