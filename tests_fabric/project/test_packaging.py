"""The digits example, from the checkout and from both kinds of installation."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import torch

from tests_fabric.helpers.harness import ROOT, command, python


def accuracy(result):
    assert result.returncode == 0, result.stderr
    (percent,) = re.findall(r"held-out accuracy: ([\d.]+)% of 360 digits", result.stdout)
    return float(percent)


@pytest.mark.slow
def test_the_demo(tmp_path):
    pytest.importorskip("sklearn")
    from examples.digits_raw import classifier

    result = command("run", "--devices", 2, "--accelerator", "cpu", ROOT / "examples/digits.py", cwd=tmp_path)
    assert accuracy(result) >= 97
    assert result.stderr.count("fabric: ") == result.stderr.count(" 0/20") == 1
    classifier().load_state_dict(torch.load(tmp_path / "runs/digits.ckpt", weights_only=True)["model"])


@pytest.mark.slow
def test_the_raw_version(tmp_path):
    pytest.importorskip("sklearn")
    assert accuracy(python(ROOT / "examples/digits_raw.py", cwd=tmp_path, env={"EPOCHS": "3"})) >= 90


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    def run(*args):
        return subprocess.run(list(map(str, args)), cwd=tmp_path, capture_output=True, text=True, check=True)

    target = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        (target,) = (tmp_path / "dist").glob("torch_fabric-*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    run(tmp_path / "env/bin/pip", "install", "--no-deps", target)
    # torch and the rest come from this environment. A path file does not read that one's own path files.
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(tmp_path / "env/bin/python", "-c", "import fabric; print(fabric.__file__)").stdout.startswith(
        str(packages)
    )
    assert (packages / "fabric/py.typed").exists()
    shutil.copy(ROOT / "examples/digits.py", tmp_path)
    assert accuracy(run(tmp_path / "env/bin/fabric", "run", "--devices", 2, "--accelerator", "cpu", "digits.py")) >= 97
