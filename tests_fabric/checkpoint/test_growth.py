"""What must not grow with the number of ranks, or the number of Fabrics."""

import gc
import threading
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import files
from fabric._checkpoint.format import lazy_tensor
from fabric._checkpoint.sharded import shard_index
from fabric._core.tensors import shards
from fabric._storage.paths import StoragePath
from tests_fabric.helpers.checkpoints import BATCHES, alone, new_state, train
from tests_fabric.helpers.harness import JOBS, assert_same, lm_loss, on_ranks, share, weights


def counts_on(ranks, folder):
    return replace(JOBS["fsdp2"], ranks=ranks).run(files.count, str(folder / str(ranks)))[0]


def test_only_rank_0_has_more_files_to_handle_in_a_larger_job(tmp_path):
    small, large = (counts_on(size, tmp_path)[1:] for size in (2, 4))
    for call in ("save", "load"):
        assert 0 < max(own[call]["file calls"] for own in large) <= small[0][call]["file calls"]


@on_ranks(["hybrid2x2", "tp2x2"])
def test_a_replica_is_written_once(fabric, tmp_path):
    state, comm = train(fabric, new_state(fabric), 1), fabric.strategy.comm
    with mock.patch.object(comm, "all_gather_object", wraps=comm.all_gather_object) as gathered:
        fabric.save(tmp_path / "a", state)
    assert "blocks" not in str(gathered.call_args_list)
    for shape, _, locations in shard_index.read(StoragePath.of(tmp_path / "a" / ".metadata")).tensors.values():
        assert sum(torch.Size(location.bounds[1]).numel() for location in locations) == shape.numel()
    loaded = new_state(fabric, seed=5)
    fabric.load(tmp_path / "a", loaded)
    assert_same(weights(loaded["model"]), weights(state["model"]))
    assert_same(fabric.load(tmp_path / "a")["model"], weights(state["model"]))


@on_ranks(["ddp3"])
def test_a_load_between_micro_batches_reads_only_this_ranks_gradients(fabric, tmp_path):
    state = new_state(fabric)
    with fabric.no_backward_sync(state["model"]):
        fabric.backward(lm_loss(state["model"], *share(fabric, BATCHES[0])))
    fabric.save(tmp_path / "a", state)
    loaded = new_state(fabric)
    with (
        mock.patch.object(lazy_tensor, "read_tensor", wraps=lazy_tensor.read_tensor) as staged,
        mock.patch.object(shards, "read", wraps=shards.read) as read,
    ):
        fabric.load(tmp_path / "a", loaded)
    gradients = [[p.grad for p in one["model"].parameters()] for one in (loaded, state)]
    assert_same(*gradients)
    own = gradients[1][0].cpu()
    seen = [call.args[0] for call in (*staged.call_args_list, *read.call_args_list) if call.args[0].shape == own.shape]
    weight = state["model"].embed.weight.cpu()
    assert seen and all(torch.equal(tensor, own) or torch.equal(tensor, weight) for tensor in seen)


@pytest.mark.parametrize("asked", [True, False])
def test_background_buffers_go_with_their_fabric(asked, tmp_path):
    fabric = alone()
    future = fabric.save(tmp_path / "a", {"t": torch.ones(10)}, blocking=False)
    future.result() if asked else fabric.load(tmp_path / "a")
    (buffer,) = (weakref.ref(one) for kind in fabric._checkpointer._background._buffers.values() for one in kind)
    del fabric
    for thread in threading.enumerate():
        if thread.name == "fabric-save":
            thread.join()
    gc.collect()
    assert buffer() is None
