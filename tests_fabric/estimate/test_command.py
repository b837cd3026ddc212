"""What `fabric estimate` prints and returns, which scripts it follows, and that it changes no file."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from fabric._cli import main
from tests_fabric.helpers import gpt
from tests_fabric.helpers.harness import ROOT, command

MIB = 2**20


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def figures(text):
    """The rows of each strategy's table, in bytes."""
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    tables = [re.findall(r"^  ([a-z ]+?) +([\d.]+) (\w+)$", block, re.MULTILINE) for block in text.split("\n\n")]
    return [{name: float(number) * units[unit] for name, number, unit in rows} for rows in tables if rows]


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    """The result of the command, and the script's folder before and after it."""
    folder = tmp_path_factory.mktemp("careless")
    (folder / "out" / "old").mkdir(parents=True)
    for name in ("old/kept.txt", "notes.txt", "settings.json", "train.log", "model.ckpt"):
        (folder / "out" / name).write_text("real")
    torch.save({"0.weight": torch.ones(1024, 1024), "1.weight": torch.ones(1024, 1024)}, folder / "out" / "weights.pt")
    torch.save(torch.arange(1024), folder / "out" / "tokens.pt")
    before = snapshot(folder)
    options = ["--num-nodes", 2, "--devices", 2, "--strategy", "ddp", "--strategy", "fsdp", "--memory", "36MiB"]
    done = command("estimate", *options, Path(__file__).with_name("careless.py"), cwd=folder, timeout=300)
    return done, before, snapshot(folder)


def test_no_file_changes(careless):
    done, before, after = careless
    assert done.stderr == ""
    assert after == before


def test_the_parts_and_the_bytes_sent_are_those_of_the_model(careless):
    ddp, fsdp = figures(careless[0].stdout)
    weights, ranks = 8 * MIB, 4
    assert (ddp["parameters"], ddp["optimizer state"], ddp["gathered weights"]) == (weights, 2 * weights, 0)
    assert ddp["gradients"] >= weights
    assert ddp["sent in a step"] == 2 * weights * (ranks - 1) / ranks
    assert (fsdp["parameters"], fsdp["optimizer state"]) == (weights / ranks, 2 * weights / ranks)
    assert fsdp["sent in a step"] >= ddp["sent in a step"]


def test_memory_says_which_strategies_fit_and_sets_the_status(careless):
    done = careless[0]
    assert re.search(r"ddp on 4 ranks, 32-true: peak .* on each rank, which does not fit in 36.0 MiB", done.stdout)
    assert re.search(r"fsdp on 4 ranks, 32-true: peak .* on each rank, which fits in 36.0 MiB", done.stdout)
    assert "The largest part is the " in done.stdout and "fragmentation" in done.stdout
    assert done.returncode == 3


FAILING = """\
import os, subprocess, torch
from fabric import Fabric
fabric = Fabric()
model = fabric.setup(torch.nn.Linear(64, 64))
if fabric.strategy.name == "ddp":
    model(torch.zeros(100, 63, device=fabric.device))
if fabric.strategy.name == "fsdp":
    step = fabric.load("last.ckpt")["step"]
subprocess.run("echo made up > real.txt", shell=True)
"""


@pytest.mark.slow
def test_a_script_that_cannot_be_followed_gets_an_error_with_its_line(tmp_path):
    (tmp_path / "train.py").write_text(FAILING)
    (tmp_path / "real.txt").write_text("real")
    strategies = ["--strategy=ddp", "--strategy=fsdp", "--strategy=zero"]
    done = command("estimate", "--devices", 2, *strategies, "train.py", cwd=tmp_path, timeout=300)
    wrong_shape, needs_checkpoint, never_steps = done.stderr.split("Error: The estimate cannot follow train.py")[1:]
    assert "train.py:6: model(torch.zeros(100, 63" in wrong_shape and "RuntimeError" in wrong_shape
    assert "train.py:8: step = " in needs_checkpoint and "starts afresh" in needs_checkpoint
    assert "ended after 0 optimizer step(s)" in never_steps
    assert (done.returncode, done.stdout) == (1, "")
    if sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) >= 2:  # has Landlock
        assert (tmp_path / "real.txt").read_text() == "real"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "80", __file__], "'80' is not a size"),
        (["--devices", "auto", __file__], "Give the number"),
        (["--strategy", "fsdp", "--strategy", "fdsp", __file__], "Did you mean 'fsdp'"),
        (["missing.py"], "is not a file"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    result = CliRunner().invoke(main, ["estimate", *arguments])
    assert result.exit_code in (1, 2) and message in result.output


PRETRAINED = """\
import copy, torch, transformers
from fabric import Fabric
fabric = Fabric()
model = transformers.AutoModelForCausalLM.from_pretrained("model")
assert model.model.norm.weight.tolist() != [1.0] * 24, "the weights were read"
teacher = fabric.setup(copy.deepcopy(model).requires_grad_(False))
model.save_pretrained("model")
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
tokens = torch.randint(24, (2, 128), device=fabric.device)
while True:
    loss = model(tokens, attention_mask=tokens > 0, labels=tokens).loss + teacher(tokens).logits.mean()
    fabric.backward(loss)
    optimizer.step()
"""


@pytest.mark.slow
def test_from_pretrained_reads_no_weights_and_save_pretrained_writes_none(tmp_path):
    model = gpt.llama(vocab_size=2**14)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "train.py").write_text(PRETRAINED)
    before = snapshot(tmp_path)
    done = command("estimate", "train.py", cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert figures(done.stdout)[0]["parameters"] == pytest.approx(2 * weights, rel=0.03)
    assert snapshot(tmp_path) == before


MAPPING = """\
import os, datasets, pyarrow, torch
assert datasets.load_from_disk("data").map(lambda row: {"y": 2 * row["x"]})[2]["y"] == 4
open("results.txt", "w").close()
open(os.environ["TORCH_HOME"] + "/hub/download", "w").close()
score = torch.randn(10_000).sum().item()
open(os.environ["TORCH_HOME"] + "/hub/score", "w").close()
pyarrow.OSFile("missing")
"""


@pytest.mark.slow
def test_only_downloads_stay_where_the_caches_share_a_folder_with_the_run(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"x": [0, 1, 2]}).save_to_disk(tmp_path / "data")
    (tmp_path / "train.py").write_text(MAPPING)
    (tmp_path / "results.txt").write_text("real")
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "link"))
    before = snapshot(tmp_path)
    done = command("estimate", "train.py", cwd=tmp_path, timeout=300)
    assert 'train.py:7: pyarrow.OSFile("missing")' in done.stderr
    (tmp_path / "disk" / "hub" / "download").unlink()
    (tmp_path / "disk" / "hub").rmdir()
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("example", ["digits.py", "long_context.py"])
def test_the_examples_are_followed(example, tmp_path):
    options = ["--devices", 8, "--precision", "bf16-mixed", "--strategy", "zero", "--strategy", "fsdp"]
    done = command("estimate", *options, ROOT / "examples" / example, cwd=tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    zero, fsdp = figures(done.stdout)
    assert 0 < fsdp["parameters"] < zero["parameters"]
    assert snapshot(tmp_path) == {}
