"""`fabric doctor --train`. The manual's own command runs all of its rows, in tests_fabric/project/test_docs.py."""

import json
import os
import re
import signal
import socket

import pytest
import torch
from click.testing import CliRunner

from fabric._cli import main
from fabric._cli.self_test.table import anonymize
from fabric._cli.self_test.training import Run
from fabric._cli.self_test.trials import plan_groups
from fabric._core.config.settings import PRECISIONS
from fabric.accelerators import CPUAccelerator, MPSAccelerator, XLAAccelerator
from tests_fabric.helpers.harness import command, gpu_count
from tests_fabric.helpers.processes import PYTHON

TRAIN = [*PYTHON, "-m", "fabric", "doctor", "--train"]
# Python imports this as each process starts. FAULTS names what goes wrong on rank 1 in each precision.
FAULTS = """
import ctypes, json, os, pathlib, signal, socket

if os.environ.get("RANK") == "1":
    from fabric.fabric import Fabric

    faults, backward, load = json.loads(os.environ["FAULTS"]), Fabric.backward, Fabric.load

    def faulty_backward(fabric, loss):
        fault = faults.get(fabric.strategy.precision.precision)
        if fault == "hang":  # in native code that holds Python's lock, and deaf to SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path(os.environ["TMPDIR"], "hangs").touch()
            ctypes.PyDLL(None).sleep(1000)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "error":
            raise OSError(f"{socket.gethostname()} at 10.1.2.3 refuses {os.environ['HF_TOKEN']}")
        backward(fabric, 1.5 * loss if fault == "gradient" else loss)

    def faulty_load(fabric, path, state):
        load(fabric, path, state)
        if faults.get(fabric.strategy.precision.precision) == "resume":
            state["optimizer"].state.clear()

    Fabric.backward, Fabric.load = faulty_backward, faulty_load
"""


def start(place, faults, *options):
    """DDP in each precision that `faults` has."""
    place.write("site/sitecustomize.py", FAULTS)
    path = f"{place.folder / 'site'}:{place.env['PYTHONPATH']}"
    env = {"PYTHONPATH": path, "TMPDIR": str(place.folder), "HF_TOKEN": "hf_0123456789"}
    precisions = [f"--precision={name}" for name in faults]
    return place.start(*TRAIN, "--strategy=ddp", *precisions, *options, FAULTS=json.dumps(faults), **env)


def results(output):
    """The last column of each row, by strategy and precision."""
    rows = re.findall(r"^(\S+) +(\S+-\w+) +\d+ +\S+ +\S+ +[\d.]+ +(.*)", output, re.MULTILINE)
    return {(strategy, precision): result for strategy, precision, result in rows}


def assert_nothing_is_left(place):
    assert not place.pids() and not list(place.folder.glob("fabric-doctor-*"))


@pytest.mark.slow
def test_wrong_results_and_a_hang_fail_their_rows_and_the_next_row_runs(place):
    faults = {"bf16-mixed": "gradient", "64-true": "resume", "16-mixed": "hang", "32-true": None}
    job = start(place, faults, "--time-limit=15")
    job.says("The resumed run differs")
    assert job.process.poll() is None and "32-true" not in job.output  # rows are printed as they end
    assert "1 ok, 3 failed, 0 skipped." in job.fails()
    assert list(results(job.output).values()) == [
        "FAILED It differs from plain PyTorch by more than 5e-02.",
        "FAILED The resumed run differs from the one that did not stop.",
        "FAILED In training: no result after 15 s",
        "ok",
    ]
    assert_nothing_is_left(place)


@pytest.mark.slow
def test_a_crash_and_an_error_fail_their_rows_and_show_no_name_or_secret(place):
    job = start(place, {"64-true": "error", "32-true": "crash"})
    job.fails()
    error, crash = results(job.output).values()
    assert "rank 1 failed" in error and "OSError: <host> at <address> refuses <secret>" in error
    assert "In training: rank 1 was killed by SIGKILL" in crash
    assert "Traceback" in job.output and "hf_0123456789" not in job.output and str(place.folder) not in job.output
    assert_nothing_is_left(place)


@pytest.mark.slow
def test_ctrl_c_ends_the_command_and_a_rank_that_hangs(place):
    job = start(place, {"32-true": "hang", "64-true": None})
    job.until((place.folder / "hangs").exists)
    os.kill(job.pid, signal.SIGINT)
    assert job.wait() == 128 + signal.SIGINT and not results(job.output)
    assert_nothing_is_left(place)


@pytest.mark.slow
def test_ranks_that_cannot_meet_are_started_only_once(place):
    options = ["--strategy=single", "--strategy=ddp", "--strategy=fsdp", "--precision=32-true"]
    job = place.start(*TRAIN, *options, GLOO_SOCKET_IFNAME="absent0")
    job.fails()
    single, ddp, fsdp = results(job.output).values()
    assert single == "ok" and ddp.startswith("FAILED In start-up") and fsdp == "FAILED The ranks did not start."


@pytest.mark.cuda
def test_on_gpus():
    options = ["--devices", min(2, gpu_count()), "--strategy=ddp", "--strategy=fsdp", "--precision=16-mixed"]
    done = command("doctor", "--train", *options, timeout=280)
    assert results(done.stdout) == {("ddp", "16-mixed"): "ok", ("fsdp", "16-mixed"): "ok"}, done.stdout + done.stderr
    assert done.returncode == 0 and "(cuda, nccl)" in done.stdout


def test_the_trials_suit_the_devices(monkeypatch):
    def planned(accelerator, devices=None):
        groups = plan_groups(accelerator, devices, (), ())
        assert [trial.precision for trial in groups[0].trials] == list(PRECISIONS)
        return [(group.processes, *dict.fromkeys(trial.strategy for trial in group.trials)) for group in groups]

    data_parallel = ("ddp", "ddp_sharded", "fsdp", "slowmo")
    assert planned(CPUAccelerator()) == [(1, "single"), (2, *data_parallel, "tensor=2", "context=2", "expert=2")]
    assert planned(CPUAccelerator(), "3") == [(1, "single"), (3, *data_parallel)]
    assert planned(CPUAccelerator(), "4")[1][-2:] == ("replicate=2", "tensor=2,context=2")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert planned(MPSAccelerator()) == [(1, "single")]
    monkeypatch.setattr(XLAAccelerator, "devices", lambda *_: [torch.device("xla", index) for index in range(4)])
    assert planned(XLAAccelerator()) == [(1, "single"), (1, "xla"), (1, "xla_fsdp")]


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ("--devices 2", {}, "--devices is an option of --train"),
        ("--train --accelerator cpu --devices 3 --strategy tensor=2", {}, "not tried on 3 cpu device(s). Choose from"),
        ("--train --precision 8-true", {}, "precision='8-true' is not known"),
        ("--train", {"RANK": "0", "WORLD_SIZE": "2"}, "one of 2 processes that torchrun has started"),
    ],
)
def test_what_it_refuses(options, env, message):
    result = CliRunner().invoke(main, ["doctor", *options.split()], env=env)
    assert result.exit_code and message in result.output


def test_a_nan_is_the_largest_difference():
    ones = torch.ones(2)
    assert Run(ones, ones * torch.nan).difference_from(Run(ones, ones)) == torch.inf


def test_text_for_a_bug_report_has_no_name_address_or_secret(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node17")
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "abc/def+ghi")
    text = (
        "Node17.lab.org:81 [fe80::1a:2b]:5 10.0.0.7 http://ada:pw@proxy/x /home/ada/a.py abc/def+ghi c10::Error 2.28.9"
    )
    assert anonymize(text) == "<host>:81 [<address>]:5 <address> <url> ~/a.py <secret> c10::Error 2.28.9"
    assert anonymize("at 16:44:05.37") == "at 16:44:05.37"
