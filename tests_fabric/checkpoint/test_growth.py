"""What must not grow with the number of ranks, the length of a list, or the number of Fabrics."""

import collections
import gc
import sys
import threading
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import files
from fabric._checkpoint import metadata, plain_data, tensors
from fabric._core import shards
from tests_fabric.helpers.checkpoints import BATCHES, alone, both_kinds, new_state, train
from tests_fabric.helpers.harness import JOBS, assert_same, lm_loss, on_ranks, share, weights


def counts_on(ranks, folder):
    return replace(JOBS["fsdp2"], ranks=ranks).run(files.count, str(folder / str(ranks)))[0]


@pytest.mark.parametrize("sizes", [(2, 4), pytest.param((4, 8, 16), marks=pytest.mark.slow)])
def test_only_rank_0_has_more_to_do_in_a_larger_job(sizes, tmp_path):
    others = [own for size in sizes for own in counts_on(size, tmp_path)[1:]]
    assert all(own == others[0] for own in others)
    assert others[0]["save"]["shards listed"] == 0 < others[0]["load"]["shards listed"]


@on_ranks(["hybrid2x2", "tp2x2"])
def test_a_replica_is_written_once_and_found_without_the_full_index(fabric, tmp_path):
    state, comm = train(fabric, new_state(fabric), 1), fabric.strategy.comm
    with mock.patch.object(comm, "all_gather_object", wraps=comm.all_gather_object) as gathered:
        fabric.save(tmp_path / "a", state)
    assert "blocks" not in str(gathered.call_args_list)
    loaded = new_state(fabric, seed=5)
    with mock.patch.object(metadata, "loads", wraps=metadata.loads) as loads:
        fabric.load(tmp_path / "a", loaded)
        assert loads.call_count == fabric.is_global_zero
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
        mock.patch.object(tensors, "read_tensor", wraps=tensors.read_tensor) as staged,
        mock.patch.object(shards, "read", wraps=shards.read) as read,
    ):
        fabric.load(tmp_path / "a", loaded)
    gradients = [[p.grad for p in one["model"].parameters()] for one in (loaded, state)]
    assert_same(*gradients)
    own = gradients[1][0].cpu()
    seen = [call.args[0] for call in (*staged.call_args_list, *read.call_args_list) if call.args[0].shape == own.shape]
    weight = state["model"].embed.weight.cpu()
    assert seen and all(torch.equal(tensor, own) or torch.equal(tensor, weight) for tensor in seen)


def calls_in_fabric(work):
    calls = 0

    def profile(frame, event, arg):
        nonlocal calls
        calls += "/fabric/" in frame.f_code.co_filename and frame.f_code.co_name != "persistent_id"

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def long_values(length):
    numbers = range(length)
    return {
        "list": list(numbers),
        "pairs": [(number, 0.5) for number in numbers],
        "rows": [{"step": number, "loss": None} for number in numbers],
        "by name": {str(number): number for number in numbers},
        "set": set(numbers),
        "counter": collections.Counter(numbers),
    }


@both_kinds
@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_makes_no_call_for_each_item_of_a_long_container(kind, blocking, tmp_path):
    fabric = alone(kind)

    def calls(length):
        state = long_values(length)
        count = calls_in_fabric(lambda: fabric.save(tmp_path / "a", state, blocking=blocking))
        assert fabric.load(tmp_path / "a") == state
        return count

    calls(100)
    assert calls(2000) < calls(100) + 200


@both_kinds
def test_a_tensor_at_the_end_of_a_long_list_is_still_found(kind, tmp_path):
    for last in (torch.ones(1), {"t": torch.ones(1)}, [[[[[torch.ones(1)]]]]]):
        assert not plain_data.has_plain_items([*range(100), last])
    generator = torch.Generator().manual_seed(1)
    alone(kind).save(tmp_path / "a", {"items": [*range(100), generator], "rows": [{"t": torch.ones(1)}] * 100})
    state = {"items": [*[0] * 100, torch.Generator()], "rows": []}
    alone().load(tmp_path / "a", state)
    assert state["items"][99] == 99 and state["items"][100].initial_seed() == 1 and state["rows"][99]["t"] == 1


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
