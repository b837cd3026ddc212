"""A job that is stopped or killed goes on to the weights of one that was left alone."""

import os
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fabric import Fabric
from tests_fabric.helpers.harness import assert_same, jobs
from tests_fabric.helpers.processes import PYTHON, RUN, SCRIPTS, until
from tests_fabric.scripts import train

pytest_plugins = ["tests_fabric.helpers.processes"]
TRAIN = SCRIPTS / "train.py"


def train_in(folder, ranks, *args):
    """Run the script's function on ranks forked from here."""

    def on_rank(fabric):
        os.chdir(folder)
        train.train(fabric, train.parser.parse_args([str(arg) for arg in args]))

    folder.mkdir(exist_ok=True)
    Fabric(accelerator="cpu", strategy="ddp_fork", devices=ranks).launch(on_rank)


def assert_undisturbed(place, ranks, *args):
    train_in(place.folder / "reference", ranks, *args)
    assert_same(torch.load(place.folder / "final.pt"), torch.load(place.folder / "reference/final.pt"))


@jobs(["ddp3", "ddp3-gloo"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_the_same_step(job, number):
    def scenario(fabric):
        for step in range(100):
            if fabric.should_stop():
                return step
            if (step, fabric.global_rank) == (4, 2):
                signal.raise_signal(number)

    assert job.run(scenario) == [5, 5, 5]


@jobs(["ddp2"])
def test_a_loop_in_another_thread_is_stopped_by_a_signal(job):
    def loop(fabric):
        assert not fabric.should_stop()
        if fabric.global_rank == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        return until(fabric.should_stop, 30)

    assert job.run(lambda fabric: ThreadPoolExecutor().submit(loop, fabric).result()) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "strategy", "number"),
    [
        ([*RUN, "--devices", 2], "ddp", signal.SIGTERM),
        (PYTHON, "ddp", signal.SIGUSR1),
        (PYTHON, "ddp_fork", signal.SIGUSR1),
    ],
    ids=["run", "launch", "fork"],
)
def test_a_signal_to_every_process_lets_the_loop_save_and_end(place, command, strategy, number, capfd):
    place.write("slowly", "")
    options = ["--ranks", 2, "--workers", 2, "--pace", 0.5]
    job = place.start(*command, TRAIN, *options, "--start", strategy)
    place.rank_pids(2)
    place.signal_all(number)
    first, second = re.findall(r"stopped at step (\d+)", job.succeeds())
    assert first == second and "Traceback" not in job.output
    place.empties()

    (place.folder / "slowly").unlink()
    train_in(place.folder, 2, *options)
    assert f"resumed from {first}" in capfd.readouterr().out
    assert_undisturbed(place, 2, *options)


@pytest.mark.slow
def test_chaos(place):
    kills = 20
    chance = random.Random(kills)
    place.write("slowly", "")
    options = ["--epochs", 2 * kills, "--save-every", 2, "--pace", 0.05]
    job = place.start(*RUN, "--devices", 3, "--max-restarts", kills, TRAIN, *options, FABRIC_LOG_LEVEL="DEBUG")
    job.says("ready for a warm restart")
    for kill in range(1, kills + 1):
        pids = place.rank_pids(3)
        for path in place.folder.glob("pid?"):
            path.unlink()
        time.sleep(chance.uniform(0.1, 0.4))
        victim = chance.randrange(3)
        if kill % 2:  # during a save, and then mostly the rank that writes
            victim = chance.choice([0, 0, victim])
            while not (place.folder / f"saving{victim}").exists():
                assert job.process.poll() is None, job.output
                time.sleep(0.0005)
            time.sleep(chance.uniform(0, 0.003))
        os.kill(pids[victim], signal.SIGKILL)
        job.says(f"restart {kill} of")
        assert (
            f"rank {victim} was killed by SIGKILL"
            in job.output.rpartition(f"\nfabric: restart {kill} of")[0].splitlines()[-1]
        ), job.output
        for path in place.folder.glob("saving?"):
            path.unlink()
    (place.folder / "slowly").unlink()
    assert re.search(r"resumed from \d", job.succeeds())
    assert_undisturbed(place, 3, "--epochs", 2 * kills)
