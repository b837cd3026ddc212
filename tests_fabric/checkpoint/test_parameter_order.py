"""An optimizer's parameters are matched by name, across ranks and across runs, whatever their order in its groups."""

import random

import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError, MismatchError
from tests_fabric.helpers.checkpoints import BATCHES, alone, train
from tests_fabric.helpers.harness import assert_close, assert_same, lm_loss, on_ranks, share, tiny_lm, weights


def shuffled_adam(model, order):
    """Two groups, in an order that differs as that of a set of parameters does from one process to the next."""
    named = list(model.named_parameters())
    random.Random(order).shuffle(named)
    groups = [{"params": [(name, p) for name, p in named if p.dim() == dim], "lr": dim / 100} for dim in (1, 2)]
    return torch.optim.Adam(groups, eps=1e-3)


def shuffled_state(fabric, order, seed=0):
    model = tiny_lm(seed)
    optimizer = shuffled_adam(model, order)
    if fabric is not None:
        model, optimizer = fabric.setup(model, optimizer)
    return {"optimizer": optimizer, "model": model, "step": 0}


@on_ranks(["single", "ddp2", "zero3", "fsdp3", "slowmo2-joined"])
def test_training_and_resuming_with_another_order_on_each_rank_and_in_each_run(fabric, tmp_path):
    state = train(fabric, shuffled_state(fabric, fabric.global_rank), 2)
    fabric.save(tmp_path / "a", state)
    expected = weights(train(fabric, state, 4)["model"])
    assert_close(expected, weights(train(None, shuffled_state(None, 0), 4)["model"]))

    resumed = shuffled_state(fabric, 10 + fabric.global_rank, seed=1)
    with torch.no_grad():  # under FSDP this leaves parameters gathered
        lm_loss(resumed["model"], *share(fabric, BATCHES[0]))
    fabric.load(tmp_path / "a", resumed)
    assert_same(weights(train(fabric, resumed, 4)["model"]), expected)
    by_name = dict(resumed["model"].named_parameters())
    for group in resumed["optimizer"].param_groups:
        assert all(by_name[name] is p for name, p in zip(group["param_names"], group["params"], strict=True))

    before_set_up = shuffled_state(None, 20 + fabric.global_rank, seed=1)
    fabric.load(tmp_path / "a", before_set_up)
    model, optimizer = fabric.setup(before_set_up["model"], before_set_up["optimizer"])
    assert_close(weights(train(fabric, {"model": model, "optimizer": optimizer, "step": 2}, 4)["model"]), expected)


@on_ranks(["zero3"])
def test_a_group_that_is_added_later_and_an_optimizer_that_is_set_up_first(fabric):
    def loop(fabric, rank):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(6)))
        first, later = (random.Random(rank).sample(list(part.parameters()), 3) for part in (model[:3], model[3:]))
        optimizer = torch.optim.Adam(first, lr=0.1)
        if fabric:
            optimizer = fabric.setup_optimizers(optimizer)
            model = fabric.setup(model)
        for step in range(3):
            model.zero_grad()
            loss = (model(torch.ones(3, device=first[0].device)) - 1).square().sum()
            fabric.backward(loss) if fabric else loss.backward()
            optimizer.step()
            if step == 0:
                optimizer.add_param_group({"params": later})
        return weights(model)

    assert_close(loop(fabric, fabric.global_rank), loop(None, 0))


@on_ranks(["ddp2", "zero3", "fsdp2"])
def test_ranks_whose_optimizers_differ_are_refused(fabric):
    model = fabric.setup(nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3))))
    a, b, c = model.parameters()
    x, y = (torch.ones(1, device=fabric.device, requires_grad=True) for _ in range(2))

    def refused(usual, last, match, keeps_list=False):
        groups = last if fabric.global_rank == fabric.world_size - 1 else usual
        optimizer = torch.optim.SGD([{"params": group} for group in groups])
        if keeps_list:
            optimizer.averages = [p.detach().clone() for p in groups[0]]
        with pytest.raises(MismatchError, match=match):
            fabric.setup_optimizers(optimizer)

    refused([[a, b]], [[a, c]], "'1.weight' is in group 0 on rank 0, but in no group on another rank")
    refused([[a, b], [c]], [[a, c], [b]], "'1.weight' is in group 0 on rank 0, but in group 1")
    refused([[a, x]], [[a]], r"groups have \[2\] parameters on rank 0, but \[1\]")
    refused([[a, x, y]], [[y, a, x]], "have no names")
    refused([[a, b]], [[b, a]], "tensors of its own", keeps_list=True)


def test_models_are_told_apart_and_state_of_other_parameters_is_refused(tmp_path):
    def build(fabric, keys, choose=lambda a, b: [[a.weight, b.weight], [a.bias]]):
        state = {key: fabric.setup(nn.Linear(2, 2)) for key in keys}
        groups = [{"params": group} for group in choose(state["a"], state["b"])]
        return state | {"optimizer": fabric.setup_optimizers(torch.optim.SGD(groups, momentum=0.5))}

    def order(state):
        return list(map(id, state["optimizer"].param_groups[0]["params"]))

    fabric = alone()
    saved = build(fabric, "ab")
    fabric.backward(saved["a"](torch.ones(2)).sum() + saved["b"](torch.full((2,), 2.0)).sum())
    saved["optimizer"].step()
    fabric.save(tmp_path / "a", saved)

    state = build(fabric, "ba", lambda a, b: [[b.weight, a.weight], [a.bias]])
    before = order(state)
    with pytest.raises(CheckpointError, match="lacks"):
        fabric.load(tmp_path / "a", state | {"missing": 0})
    assert order(state) == before
    fabric.load(tmp_path / "a", state)
    assert [state["optimizer"].state[state[key].weight]["momentum_buffer"].mean() for key in "ab"] == [1, 2]

    with pytest.raises(CheckpointError, match="'b.weight' is in group 0 there, but in group 1 here"):
        fabric.load(tmp_path / "a", build(fabric, "ab", lambda a, b: [[a.weight, a.bias], [b.weight]]))
    with pytest.raises(CheckpointError, match="other parameters: 'a.bias'.*strict=False"):
        fabric.load(tmp_path / "a", build(fabric, "ab", lambda a, b: [[a.weight, b.weight], [b.bias]]))
