"""The checkpoints of earlier releases load whole, and their runs go on. fixtures/make_released.py has made them."""

import shutil
from functools import partial

import pytest
import torch

from fabric import strategies
from tests_fabric.fixtures.make_released import RUNS, SAVED_AFTER, new_state, train
from tests_fabric.helpers.checkpoints import FIXTURES, alone
from tests_fabric.helpers.harness import Job, on_gpus

RELEASES = {"1e6be58": RUNS.keys() - {"mesh"}, "23e8cda": RUNS.keys()}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in RELEASES:
        shutil.unpack_archive(FIXTURES / f"released-{release}.zip", folder / release)
    return folder


def paths_of(name, released):
    return [released / release / name for release, names in RELEASES.items() if name in names]


def go_on(fabric, path):
    state = new_state(fabric, seed=1)
    assert fabric.load(path, state) == {}
    assert state["batches"] == SAVED_AFTER
    return train(fabric, state)


def go_on_as_the_release_did(fabric, paths, tolerance):
    for path in paths:
        seen, expected = go_on(fabric, path), torch.load(f"{path}.rank{fabric.global_rank}")
        assert (seen["samples"], seen["draws"]) == (expected["samples"], expected["draws"]), path
        assert seen["losses"] == pytest.approx(expected["losses"], rel=tolerance), path


@pytest.mark.parametrize("name", RUNS)
def test_under_the_same_strategy(name, released):
    kind, options, ranks, precision = RUNS[name]
    job = Job(kind and partial(getattr(strategies, kind), **options), ranks)
    tolerance = 1e-2 if precision else 1e-3 if on_gpus() else 1e-5
    job.run(go_on_as_the_release_did, paths_of(name, released), tolerance, precision=precision)


@pytest.mark.parametrize("name", ["ddp", "ddp-fp16", "zero", "fsdp-full", "fsdp-sharded", "mesh"])
def test_in_one_process(name, released):
    precision = RUNS[name][3]
    for path in paths_of(name, released):
        ranks = [torch.load(file) for file in path.parent.glob(f"{name}.rank*")]
        seen = go_on(alone(precision=precision), path)
        samples = [set().union(*batches) for batches in zip(*(rank["samples"] for rank in ranks), strict=True)]
        assert list(map(set, seen["samples"])) == samples
        losses = torch.tensor([rank["losses"] for rank in ranks]).mean(0).tolist()
        assert seen["losses"] == pytest.approx(losses, rel=1e-2 if precision else 1e-4)
