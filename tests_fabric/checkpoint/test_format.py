"""Checkpoints of format version 1 must load for ever. `write` made the fixtures: add new ones, never replace these."""

import zipfile
import zlib

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests_fabric.helpers.checkpoints import FIXTURES, alone
from tests_fabric.helpers.harness import JOBS, assert_close, weights


def build():
    model = nn.Linear(1, 3)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def loss(model, batch):
    return model(batch.float()[:, None]).square().mean()


def run(fabric, resume=None, stop=None):
    """Train on global batches of four, and note their samples."""
    model, optimizer = fabric.setup(*build())
    loader = fabric.setup_dataloader(DataLoader(range(20), batch_size=4 // fabric.world_size, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "seen": []}
    if resume:
        assert fabric.load(resume, state) == {}
    for batch in loader:
        optimizer.zero_grad()
        fabric.backward(loss(model, batch))
        optimizer.step()
        state["seen"].append(fabric.gather(batch).tolist())
        if len(state["seen"]) == stop:
            break
    return state


def write(name, path):
    JOBS[name].run(lambda fabric: fabric.save(path, run(fabric, stop=2)))


@pytest.mark.parametrize("job", ["single", "fsdp2"])
@pytest.mark.parametrize("name", ["version-1.ckpt", "version-1.shards"])
def test_version_1_goes_on(name, job):
    def go_on(fabric):
        state = run(fabric, resume=FIXTURES / name)
        return state["seen"], weights(state["model"])

    seen, ended = JOBS[job].run(go_on)[0]
    assert seen[:2] == alone().load(FIXTURES / name)["seen"]
    assert sorted(sample for batch in seen for sample in batch) == list(range(20))
    model, optimizer = build()
    for batch in seen:
        optimizer.zero_grad()
        loss(model, torch.tensor(batch)).backward()
        optimizer.step()
    assert_close(ended, weights(model))


def test_a_file_is_as_the_docs_describe_it(tmp_path):
    write("single", path := tmp_path / "a")
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert archive.comment == b"fabric crc32 %08x" % zlib.crc32(path.read_bytes()[:-21])
    new, old = (torch.load(file, weights_only=True)["__fabric__"] for file in (path, FIXTURES / "version-1.ckpt"))
    assert new["version"] == 1 and new.keys() == old.keys()
    # The loader that `run` has set up gives a rank the optional key `loaders`, which the fixture lacks.
    assert new["ranks"][0].keys() == old["ranks"][0].keys() | {"loaders"}
    assert new["ranks"][0]["loaders"].keys() == {"count", "kinds"}
