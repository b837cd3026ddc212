"""Hydra's ranks share one folder under `fabric run`. test_launch.py has the same for `launch()`."""

import os
import signal

import pytest

from tests_fabric.helpers.processes import RUN, closed_port
from tests_fabric.launch.test_warm_restart import READY

pytest_plugins = ["tests_fabric.helpers.processes"]
pytest.importorskip("hydra")
CONFIG = """
lr: 1
stamp: ${now:%S-%f}
"""
SHARED = "hydra.run.dir=runs/${oc.env:FABRIC_JOB_START}"
SCRIPT = """
import logging, os, time
import hydra
from fabric._launch.start.rank_process import end_of_imports

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    end_of_imports()
    logging.info("rank %s has lr %s", os.environ["RANK"], config.lr)
    if config.lr == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        print("waiting as", os.getpid())
        time.sleep(1000)

main()
"""


@pytest.fixture
def script(place):
    place.write("config.yaml", CONFIG)
    return place.write("train.py", SCRIPT)


def logged(place):
    (log,) = place.folder.glob("runs/*/train.log")
    return sorted(line.partition(" - ")[2] for line in log.read_text().splitlines())


@pytest.mark.slow
def test_the_folder_stays_the_same_through_a_warm_restart(place, script):
    options = ["--devices", 2, "--max-restarts", 1, "--preload", "hydra"]
    job = place.start(*RUN, *options, script, SHARED, "hydra.job.chdir=True", FABRIC_LOG_LEVEL="DEBUG")
    job.says(READY).says("waiting as", 2)
    os.kill(int(job.output.partition("waiting as")[2].split()[0]), signal.SIGKILL)
    assert "cold" not in job.succeeds()
    assert logged(place) == ["rank 0 has lr 1"] * 2 + ["rank 1 has lr 1"] * 2


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--devices 2 --max-restarts 1 train.py", "add 'hydra.run.dir=outputs/${oc.env:FABRIC_JOB_START}'"),
        ("--max-restarts 1 train.py hydra.run.dir=runs/${stamp}", "hydra.run.dir uses ${now:...}"),
        ("--max-restarts 1 train.py --multirun lr=1", "hydra.sweep.dir uses ${now:...}"),
        ("--devices 2 train.py --multirun lr=1 hydra.sweep.dir=runs", "ddp_spawn"),
    ],
)
def test_a_folder_that_could_change_and_a_multirun_on_several_ranks_are_refused(place, script, words, advice):
    job = place.start(*RUN, *words.split())
    assert advice in job.fails() and "has lr" not in job.output and "restart 1" not in job.output


def test_hydras_own_folder_with_no_restarts_and_a_default_for_other_launchers_are_fine(place, script):
    place.start(*RUN, "--devices", 2, script, "lr=2").succeeds()
    place.write("config.yaml", "lr: 2\nhydra:\n  run:\n    dir: runs/${oc.env:FABRIC_JOB_START,${now:%f}}")
    place.start(*RUN, "--devices", 2, "--max-restarts", 1, "--no-warm-restart", script).succeeds()
    assert logged(place) == ["rank 0 has lr 2", "rank 1 has lr 2"]


@pytest.mark.slow
def test_two_machines_agree_on_the_folder(place, script):
    port, holder = closed_port()
    with holder:
        options = ["--num-nodes", 2, "--main-port", port]
        for job in [place.start(*RUN, *options, "--node-rank", node, script, "lr=2", SHARED) for node in (0, 1)]:
            job.succeeds()
    assert logged(place) == ["rank 0 has lr 2", "rank 1 has lr 2"]


FAILING = """
import hydra
from fabric import errors

@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    print("has lr", config.lr)
    raise errors.ConfigError('why')

main()
"""


def test_the_report_names_the_error_that_hydra_has_caught(place, script):
    place.write(script, FAILING)
    job = place.start(*RUN, "--max-restarts", 1, script)
    assert job.fails().endswith("rank 0 exited with status 1, after an error at train.py:7: ConfigError: why")
    assert job.output.count("has lr") == job.output.count("Traceback") == 1
