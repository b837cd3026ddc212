"""Loading the folders that torch.distributed.checkpoint writes, as Lightning's sharded strategies do."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from fabric import Fabric
from fabric.errors import CheckpointError, DamagedCheckpointError
from fabric.utilities.load import _load_distributed_checkpoint
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, jobs, tiny_lm, token_batches, weights
from tests_fabric.lightning.test_habits import train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BATCHES = token_batches(4)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def save_as_lightning_does(fabric, folder):
    net = tiny_lm()
    model, optimizer = fabric.setup(net, adam(net))
    train(model, optimizer, BATCHES[:2], fabric)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True)), checkpoint_id=folder)
    if fabric.is_global_zero:
        torch.save({"step": 2, "note": "hello"}, folder / "meta.pt")


def go_on(fabric, folder):
    net = tiny_lm(5)
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    assert fabric.load(folder, state) == {"note": "hello"}
    train(model, optimizer, BATCHES[state["step"] :], fabric)
    return weights(model)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    JOBS["fsdp2"].run(save_as_lightning_does, folder)
    return folder


@jobs(["single", "zero2", "fsdp3"])
def test_training_goes_on_from_a_sharded_folder(job, sharded):
    expected = tiny_lm()
    train(expected, adam(expected), BATCHES)
    assert_close(job.run(go_on, sharded)[0], weights(expected), 1e-4)


def test_a_plain_folder_with_numbered_optimizer_state(tmp_path):
    net, other, fabric = tiny_lm(), tiny_lm(1), Fabric(accelerator="cpu")
    optimizer, others = adam(net), adam(other)
    train(net, optimizer, BATCHES[:1])
    extra = {"sizes": [1, 2], "by_id": [({3: 4},)], "tensors": [torch.ones(2), torch.zeros(())]}
    dcp.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), **extra}, checkpoint_id=tmp_path / "a")
    assert_same(fabric.load(tmp_path / "a", {"model": other, "optimizer": others}), extra)
    assert_same(others.state_dict()["state"], optimizer.state_dict()["state"])
    assert_same(_load_distributed_checkpoint(tmp_path / "a")["model"], weights(other))

    dcp.save(tiny_lm(2).state_dict(), checkpoint_id=tmp_path / "bare")
    fabric.load_raw(tmp_path / "bare", other)
    assert_same(weights(other), weights(tiny_lm(2)))


def test_pickles_numbered_keys_and_damage_are_reported(tmp_path):
    fabric = Fabric(accelerator="cpu")
    dcp.save({"args": SimpleNamespace(lr=1), "milestones": {30: 1}}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="'args'.*weights_only=False"):
        fabric.load(tmp_path)
    state = {"milestones": {60: 1}}
    assert fabric.load(tmp_path, state, weights_only=False)["args"].lr == 1
    assert state == {"milestones": {30: 1}}
    (shards,) = tmp_path.glob("*.distcp")
    shards.write_bytes(shards.read_bytes()[:-9])
    with pytest.raises(DamagedCheckpointError, match="truncated"):
        fabric.load(tmp_path)
    shards.unlink()
    with pytest.raises(DamagedCheckpointError, match="missing"):
        fabric.load(tmp_path)
