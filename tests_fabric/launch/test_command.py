"""`fabric run` and `fabric doctor`. Scripts that import no torch start at once, so they are used where they can be."""

import json
import os
import re
import socket

import pytest

from tests_fabric.helpers.processes import PYTHON, ROOT, RUN, closed_port

pytest_plugins = ["tests_fabric.helpers.processes"]
DOCTOR = [*PYTHON, "-m", "fabric", "doctor"]
ECHO = """
import json, os, sys
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR MASTER_PORT OMP_NUM_THREADS"
seen = {name: os.environ.get(name) for name in names.split()}
seen.update(args=sys.argv[1:], name=__name__, file=__file__, path=sys.path[0], torch="torch" in sys.modules)
print(json.dumps(seen))
"""


def echoed(job):
    lines = [line for line in job.succeeds().splitlines() if line.startswith("{")]
    return sorted(map(json.loads, lines), key=lambda seen: seen["RANK"])


@pytest.mark.parametrize(
    ("words", "ranks", "args"),
    [
        (["--devices", "2", "echo.py", "--devices", "3", "-h", "--", ""], 2, ["--devices", "3", "-h", "--", ""]),
        (["--devices=2", "--main_address", "x", "echo.py", "a b", "$HOME;*"], 2, ["a b", "$HOME;*"]),
        (["echo.py", "--lr", "1", "--devices", "2", "--num_nodes=1", "x"], 2, ["--lr", "1", "x"]),
        (
            ["echo.py", "--dev", "2", "--max-restarts", "1", "--help"],
            1,
            ["--dev", "2", "--max-restarts", "1", "--help"],
        ),
        (["echo.py", "--devices", "2", "--", "--precision", "mine"], 2, ["--precision", "mine"]),
        (["--", "echo.py", "--devices", "2"], 1, ["--devices", "2"]),
        (["--devices", "2", "-m", "echo", "-m", "x"], 2, ["-m", "x"]),
        (["-m", "echo", "--devices", "2"], 2, []),
    ],
)
def test_what_follows_the_script_is_the_scripts(place, words, ranks, args):
    place.write("echo.py", ECHO)
    assert [seen["args"] for seen in echoed(place.start(*RUN, *words))] == [args] * ranks


def test_a_rank_sees_what_python_and_torchrun_would_show_it(place):
    place.write("code/echo.py", ECHO)
    ranks = echoed(place.start(*RUN, "--devices", 3, "code/echo.py"))
    share = str(max(1, len(os.sched_getaffinity(0)) // 3))
    for rank, seen in enumerate(ranks):
        assert (seen["RANK"], seen["LOCAL_RANK"], seen["GROUP_RANK"]) == (str(rank), str(rank), "0")
        assert (seen["WORLD_SIZE"], seen["LOCAL_WORLD_SIZE"], seen["OMP_NUM_THREADS"]) == ("3", "3", share)
        assert (seen["MASTER_ADDR"], seen["MASTER_PORT"]) == ("127.0.0.1", ranks[0]["MASTER_PORT"])
        assert (seen["name"], seen["file"]) == ("__main__", str(place.folder / "code/echo.py"))
        assert (seen["path"], seen["torch"]) == (str(place.folder / "code"), False)


def test_the_users_number_of_threads_stands(place):
    job = place.start(*RUN, "--devices", 2, place.write("echo.py", ECHO), OMP_NUM_THREADS="5")
    assert [seen["OMP_NUM_THREADS"] for seen in echoed(job)] == ["5", "5"]


def test_a_backport_beside_fabric_in_site_packages_does_not_hide_pythons_own_module(place):
    place.write("site/dataclasses.py", "raise ImportError('the backport was imported')")
    (place.folder / "site/fabric").symlink_to(ROOT / "fabric")
    command = "import site; site.addsitedir('site'); from fabric._cli import main; main()"
    assert echoed(place.start(*PYTHON, "-c", command, "run", place.write("echo.py", ECHO), PYTHONPATH=""))


def test_the_command_does_not_import_torch(place):
    place.write("poison/torch.py", "raise SystemExit('torch was imported')")
    path = f"{place.folder / 'poison'}:{place.env['PYTHONPATH']}"
    options = ["--devices", 2, "--accelerator", "cpu", "--strategy", "fsdp", "--precision", "bf16"]
    assert len(echoed(place.start(*RUN, *options, place.write("echo.py", ECHO), PYTHONPATH=path))) == 2


@pytest.mark.parametrize(
    ("words", "value", "fix"),
    [
        ("--devices 0 train.py", "devices='0'", "Give a count"),
        ("--devices two train.py", "devices='two'", "Give a count"),
        ("train.py --devices", "devices=''", "Give a count"),
        ("--strategy dpp train.py", "'dpp'", "Did you mean 'ddp'"),
        ("--precision bf17 train.py", "'bf17'", "Did you mean 'bf16'"),
        ("--num-nodes 2 --node-rank 2 train.py", "--node-rank 2", "count from 0"),
        ("--num-nodes 2:4 --node-rank 0 train.py", "--num-nodes 2:4", "Leave it out"),
        ("--num-nodes 4:2 train.py", "'4:2'", "such as 2:4"),
        ("--num-nodes 1:2 --accelerator tpu train.py", "TPU", "one number"),
        ("--preload json,trnsformers train.py", "'trnsformers'", "Install it"),
        ("--log-dir train.py/logs train.py", "'train.py/logs'", "writable folder"),
        ("--log-dir --tag-output train.py", "'--tag-output'", "as in --log-dir logs"),
        ("--log-dir s3://bucket/logs train.py", "'s3://bucket/logs'", "Give a folder"),
        ("--main-port 70000 train.py", "70000", "65535"),
        ("--device 2 train.py", "--device", "--devices"),
        ("trian.py", "'trian.py'", "Check its path"),
        ("-m trian", "'trian'", "Install it"),
        ("--devices 2", "nothing to run", "Give a script"),
        ("--accelerator cuda --max-restarts 3 train.py", "accelerator='cuda'", "Use accelerator='cpu'"),
        ("--precision 64 train.py", "--precision 64-true", "Make them equal"),
    ],
)
def test_bad_input_gets_the_value_and_the_fix(place, words, value, fix):
    place.write("train.py", "from fabric import Fabric\nFabric(precision='32')")
    job = place.start(*RUN, *words.split())
    job.fails()
    assert value in job.output and fix in job.output
    assert "Traceback" not in job.output and "restart" not in job.output and len(job.output.splitlines()) < 8


def test_a_busy_port_fails_before_any_rank_starts(place):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        job = place.start(*RUN, "--devices", 2, "--main-port", port, place.write("echo.py", ECHO))
        assert f"Port {port} cannot be used" in job.fails()
    assert len(job.output.splitlines()) == 1


@pytest.mark.slow
def test_a_main_address_where_nothing_answers_is_reported_after_the_stated_time(place):
    port, holder = closed_port()
    options = ["--num-nodes", 2, "--node-rank", 1, "--main-address", "127.0.0.1", "--main-port", port]
    with holder:
        job = place.start(*RUN, *options, place.write("echo.py", ECHO), FABRIC_JOIN_TIMEOUT="1")
        assert f"Waited 1 s in vain for an answer at 127.0.0.1:{port} (Connection refused)" in job.fails()
    assert "Traceback" not in job.output


def test_doctor_times_two_ranks(place):
    output = place.start(*DOCTOR).succeeds()
    assert re.search(r"two ranks +an all-reduce of 1 MiB takes [\d.]+ ms on cpu", output)
    assert re.search(r"torch +2\.", output) and re.search(r"cluster +none", output)


def test_doctor_names_fixes_and_never_imports_torch_xla(place):
    place.write("site/torch_xla-2.1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch_xla\nVersion: 2.1.0\n")
    place.write("site/torch_xla/__init__.py", "open('imported', 'w')")
    path = f"{place.folder / 'site'}:{place.env['PYTHONPATH']}"
    job = place.start(*DOCTOR, PYTHONPATH=path, RANK="0", WORLD_SIZE="2")
    assert "2 problem(s)" in job.fails()
    assert "torch_xla 2.1.0 needs torch 2.1" in job.output and "Set MASTER_ADDR and MASTER_PORT" in job.output
    assert not (place.folder / "imported").exists()
