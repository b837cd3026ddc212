"""A job loads only the part of the package that it uses, and leaves nothing of fabric's in the process."""

import ast
import json

import pytest

from tests_fabric.helpers.harness import ROOT, python


def run_plain_job(strategy, folder):
    done = python(ROOT / "tests_fabric" / "scripts" / "plain_job.py", strategy, cwd=folder, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def ddp_job(tmp_path_factory):
    return run_plain_job("ddp", tmp_path_factory.mktemp("ddp"))


def test_a_plain_ddp_job_loads_at_most_15000_lines(ddp_job):
    assert sum(ddp_job["lines"].values()) <= 15_000


def test_a_plain_ddp_job_loads_no_leaf(ddp_job):
    leaves = ("fsdp", "quantization", "huggingface", "loggers", "xla", "horovod", "fp16", "stream", "_report", "_cli")
    assert [name for name in ddp_job["lines"] if any(leaf in name for leaf in leaves)] == []


def test_ddp_leaves_no_hook_kernel_or_mode_in_the_process(ddp_job):
    assert ddp_job["left"] == []


@pytest.mark.slow
def test_fsdp_with_an_empty_model_leaves_none_either(tmp_path):
    assert run_plain_job("fsdp", tmp_path)["left"] == []


def test_the_package_has_at_most_five_torch_modes():
    assert 0 < len(modes := torch_modes(in_estimate=False)) <= 5, modes


def test_the_estimate_has_one_torch_mode_which_only_its_command_imports(ddp_job):
    assert torch_modes(in_estimate=True) == ["DryRunMode"]
    assert [name for name in ddp_job["lines"] if "_estimate" in name] == []


def torch_modes(in_estimate):
    paths = [path for path in (ROOT / "fabric").rglob("*.py") if ("_estimate" in path.parts) == in_estimate]
    trees = [ast.parse(path.read_text()) for path in paths]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    bases = ("TorchFunctionMode", "TorchDispatchMode")
    return [node.name for node in classes if any(ast.unparse(base).endswith(bases) for base in node.bases)]
