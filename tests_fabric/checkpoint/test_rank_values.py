"""Each rank gets its own values back, and a file that holds one rank's shards is refused."""

import collections
import warnings

import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError
from tests_fabric.helpers.checkpoints import alone, new_state, plain_state, train
from tests_fabric.helpers.harness import JOBS, assert_same, on_ranks, tiny_lm, weights


class Sums:
    def __init__(self, total):
        self.total = total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def own_state(fabric, number):
    model = tiny_lm()
    model.register_buffer("memory", torch.zeros(2))
    model = fabric.setup(model)
    model.memory.fill_(number)
    hidden = torch.full((number + 1,), float(number), device=fabric.device)
    return {
        "model": model,
        "noise": torch.Generator().manual_seed(number),
        "carry": {"hidden": (hidden, hidden * 2), "equal": torch.ones(3)},
        "sums": Sums([hidden + index for index in range(number)]),
        "counts": collections.Counter(range(number)),
        "tokens": 10 + number,
        "best": None if number else 0.5,
    }


def values_of(state):
    plain = {key: state[key] for key in ("carry", "tokens", "best")}
    return plain, dict(state["counts"]), state["model"].memory, state["noise"].get_state(), state["sums"].total


@pytest.mark.filterwarnings("error:.*their own values")
@on_ranks(["ddp3", "zero2", "fsdp3", "cuda-ddp2"])
def test_each_rank_gets_its_own_values_back(fabric, tmp_path):
    expected = values_of(own_state(fabric, fabric.global_rank))
    for blocking in (True, False):
        fabric.save(tmp_path / "a", own_state(fabric, fabric.global_rank), blocking=blocking)
        fabric.load(tmp_path / "a", state := own_state(fabric, 7))
        assert_same(values_of(state), expected)
        assert all(tensor.device == fabric.device for tensor in state["sums"].total)
    assert fabric.load(tmp_path / "a")["tokens"] == 10 + fabric.global_rank


def _save_own(fabric, path):
    fabric.save(path, own_state(fabric, fabric.global_rank))


def _load_rank_zeros(fabric, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fabric.load(path, state := own_state(fabric, 7))
    assert_same(values_of(state), values_of(own_state(fabric, 0)))
    return [str(warning.message) for warning in caught if "their own values" in str(warning.message)]


def test_on_another_number_of_ranks_all_get_rank_zeros_with_a_warning(tmp_path):
    JOBS["fsdp3"].run(_save_own, tmp_path / "a")
    for job in ("single", "ddp2"):
        (message,), *others = JOBS[job].run(_load_rank_zeros, tmp_path / "a")
        assert not any(others) and "equal" not in message and "weight" not in message
        for key in ("['model']['memory']", "['noise']", "['carry']['hidden'][0]", "['sums']", "['tokens']", "['best']"):
            assert f"state{key}" in message


@on_ranks(["ddp3", "zero3", "slowmo2"])
def test_equal_values_are_stored_once(fabric, tmp_path):
    state = train(fabric, new_state(fabric), 1)
    fabric.save(tmp_path / "a", state)
    assert not hasattr(torch.load(tmp_path / "a"), "_fabric_rank_values")

    rank = fabric.global_rank
    state["ids"] = {0, 8} if rank else {8, 0}  # equal, but pickled in another order
    state["nested"] = {"equal": torch.ones(10**5), "own": torch.full((10**5,), float(rank > 0)), "rank": rank}
    if not fabric.strategy.replicas_differ:
        state["moments"] = state["optimizer"].state_dict()
    fabric.save(tmp_path / "b", state)
    by_rank = torch.load(tmp_path / "b")._fabric_rank_values
    assert list(map(list, by_rank)) == [[]] + [[("nested", "own"), ("nested", "rank")]] * (fabric.world_size - 1)
    assert (tmp_path / "b").stat().st_size - (tmp_path / "a").stat().st_size < 3.5 * 4 * 10**5
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        alone().load(tmp_path / "b", {"model": tiny_lm(), "ids": set()})


@on_ranks(["ddp2"])
def test_a_key_that_rank_zero_lacks(fabric, tmp_path):
    fabric.save(tmp_path / "a", {"step": 1} | ({"buffer": [1, 2]} if fabric.global_rank else {}))
    assert fabric.load(tmp_path / "a", {"step": 0}) == ({"buffer": [1, 2]} if fabric.global_rank else {})


def _resume_metrics(fabric, path):
    import torchmetrics

    def build():
        both = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})
        return {"sum": torchmetrics.SumMetric().to(fabric.device), "both": both.to(fabric.device)}

    def update(state, value):
        for metric in state.values():
            metric.update(torch.tensor([float(value)], device=fabric.device))

    straight = build()
    for value in range(fabric.global_rank + 1):
        update(straight, value + 1)
    fabric.save(path, straight)
    fabric.load(path, resumed := build())
    results = []
    for state in (straight, resumed):
        update(state, 100)
        results.append({key: metric.compute() for key, metric in state.items()})
    assert_same(*results)


@pytest.mark.parametrize("job", ["single", "ddp3"])
def test_torchmetrics_go_on_without_being_persistent(job, tmp_path):
    pytest.importorskip("torchmetrics")
    JOBS[job].run(_resume_metrics, tmp_path / "a")


@on_ranks(["fsdp2", "tp2"])
def test_one_ranks_shards_from_torch_save_are_refused(fabric, tmp_path):
    model = fabric.setup(tiny_lm())
    before = weights(model)
    shards = {
        name: nn.Parameter(torch.zeros_like(parameter), requires_grad=False)
        for name, parameter in model.named_parameters()
    }
    if fabric.is_global_zero:
        torch.save(shards, tmp_path / "bare")
        torch.save({"model": shards}, tmp_path / "state")
    fabric.barrier()
    with pytest.raises(CheckpointError, match="only one rank's shards"):
        fabric.load_raw(tmp_path / "bare", model)
    for state in ({"model": model}, None):
        with pytest.raises(CheckpointError, match="only one rank's shards"):
            fabric.load(tmp_path / "state", state, strict=False)
    assert_same(weights(model), before)


def _save_rank_zeros_share(fabric, path):
    saved = train(fabric, new_state(fabric), 1)["optimizer"].state_dict()
    if fabric.is_global_zero:  # as an earlier release would have let it
        torch.save(saved | {"state": {index: entry for index, entry in saved["state"].items() if entry}}, path)


def _refuse_share(fabric, path):
    optimizer = new_state(fabric)["optimizer"]
    with pytest.raises(CheckpointError, match="rank 0's shard under ZeRO"):
        fabric.load_raw(path, optimizer, strict=False)
    assert not optimizer.state


def test_rank_zeros_share_of_an_optimizer_is_refused_under_any_strategy(tmp_path):
    JOBS["zero3"].run(_save_rank_zeros_share, tmp_path / "a")
    for job in ("single", "zero2"):
        JOBS[job].run(_refuse_share, tmp_path / "a")


def test_an_optimizer_with_unused_parameters_is_no_share(tmp_path):
    saved = train(None, plain_state(), 1)["optimizer"].state_dict()
    del saved["state"][max(saved["state"])]
    torch.save(saved, tmp_path / "a")
    alone().load_raw(tmp_path / "a", optimizer := plain_state()["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["state"])


@on_ranks(["ddp3", "fsdp3"])
def test_a_state_dict_that_only_rank_zero_gave_loads_on_every_rank(fabric, tmp_path):
    fabric.save(tmp_path / "a", {"model": fabric.full_state_dict(fabric.setup(tiny_lm(1)))})
    fabric.load(tmp_path / "a", {"model": (model := tiny_lm(2))}, strict=False)
    assert_same(weights(model), weights(tiny_lm(1)))
