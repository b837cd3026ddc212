"""Replicas that are no longer bit-identical are found, and a save refuses them."""

import re

import pytest
import torch
from torch import nn

from fabric._checkpoint.save.divergence import diverged_parameters
from fabric._checkpoint.save.finite import has_finite_weights
from fabric._core.tensors import shards
from fabric.errors import CheckpointError, MismatchError
from tests_fabric.helpers.checkpoints import alone
from tests_fabric.helpers.costs import device_memory, host_waits
from tests_fabric.helpers.harness import XLA, assert_same, on_ranks, seeded, tiny_lm, weights


def flip_lowest_bit(tensor):
    tensor.view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1


def swap(tensor, first, second):
    tensor.view(-1)[[first, second]] = tensor.view(-1)[[second, first]]


@on_ranks(["ddp3", "cuda-ddp2", "npu-ddp2", *XLA[1:]])
def test_every_change_of_bits_is_found(fabric):
    dtypes = [torch.float32, torch.bfloat16, torch.float64]
    with seeded(0):
        values = {f"bit_{index}": torch.randn(3, 700).to(dtype) for index, dtype in enumerate(dtypes)}
        values |= {name: torch.randn(3, 700) for name in ("near_swap", "far_swap", "same")}
    values |= {"zero": torch.zeros(()), "nan": torch.full((3,), torch.nan), "empty": torch.ones(0)}
    if fabric.global_rank == fabric.world_size - 1:
        for index in range(len(dtypes)):
            flip_lowest_bit(values[f"bit_{index}"])
        swap(values["near_swap"], 0, 1)
        swap(values["far_swap"], 0, 700)
        values["zero"].neg_()
        values["same"] = values["same"].T.contiguous().T
    module = nn.ParameterDict({name: nn.Parameter(value.to(fabric.device)) for name, value in values.items()})
    assert set(diverged_parameters(module, fabric.strategy)) == values.keys() - {"same", "nan", "empty"}


@on_ranks(["cuda-ddp2"])
def test_the_check_waits_once_and_needs_little_memory(fabric):
    model = fabric.setup(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)))
    with device_memory() as memory, host_waits() as waits:
        assert diverged_parameters(model, fabric.strategy) == []
    assert len(waits) == 1
    assert memory.growth < model[0].weight.nbytes


@on_ranks(["ddp2", "hybrid2x2", "tp2x2"])
def test_diverged_replicas_are_refused_and_kept_beside_the_good_checkpoints(fabric, tmp_path):
    model = fabric.setup(tiny_lm())
    state = {"model": model, "not set up": tiny_lm(seed=fabric.global_rank)}
    fabric.checkpoint(tmp_path, state, step=1, keep=1)
    (good,) = tmp_path.glob("checkpoint-*")
    expected = weights(model)
    if fabric.global_rank == fabric.world_size - 1:
        weight = model.blocks[1].up.weight.detach()
        (weight.to_local() if hasattr(weight, "to_local") else weight)[0, 0] += 1
    assert diverged_parameters(model, fabric.strategy) == ["blocks.1.up.weight"]

    def kept_by(call, *args, **options):
        with pytest.raises(MismatchError, match="ranks: model.blocks.1.up.weight. ") as caught:
            call(*args, **options)
        return re.search(r"/\S*(refused|\.pt)", str(caught.value))[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        rescued = kept_by(fabric.full_state_dict, model)
    for path in (rescued, kept_by(fabric.save_pretrained, tmp_path / "export", model)):
        fabric.load_raw(path, plain := tiny_lm(1))
        assert_same(weights(plain), expected)
    for path in (
        kept_by(fabric.checkpoint, tmp_path, state, step=2, keep=1, blocking=False),
        kept_by(fabric.save, good, state),
    ):
        assert_same(dict(fabric.load(path)["model"]), expected)
    assert fabric.resume(tmp_path, state) == 1
    assert diverged_parameters(model, fabric.strategy) == []


@on_ranks(["ddp2", "zero3", "fsdp3", "slowmo2"])
def test_learning_rates_that_differ_are_refused_at_the_next_save(fabric, tmp_path):
    model = fabric.setup(tiny_lm())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.5))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    is_last = fabric.global_rank == fabric.world_size - 1
    for loss in (1.0, 2.0 if is_last else 0.5):
        fabric.save(tmp_path / "a", {"model": model, "optimizer": optimizer})
        scheduler.step(loss)
    for state in ({"model": model}, {"optimizer": optimizer}):
        with pytest.raises(MismatchError, match="lr=0.5 on one rank and lr=0.25 on another.*fabric.all_reduce"):
            fabric.save(tmp_path / "a", state)
    assert list(fabric.load(tmp_path / "a")) == ["model", "optimizer"]
    if not fabric.strategy.replicas_differ:
        optimizer.param_groups[0].update(lr=0.5, betas=(0.8 if is_last else 0.9, 0.99))
        with pytest.raises(MismatchError, match=r"betas=\(0.8, 0.99\) on another"):
            fabric.save(tmp_path / "a", {"optimizer": optimizer})


@on_ranks(["single", "fsdp3"])
def test_all_ranks_learn_of_a_trained_weight_that_is_not_finite(fabric):
    model = fabric.setup(tiny_lm())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters()))

    def write(parameter, value):
        if fabric.global_rank == fabric.world_size - 1:
            shards.to_local(parameter.detach())[0, 0] = value

    write(model.frozen.weight, -torch.inf)  # as a mask may hold
    for value in (torch.nan, torch.inf, -torch.inf, 3e38):
        write(optimizer.param_groups[0]["params"][0], value)
        for state in ({"model": model}, {"model": model.state_dict()}):
            assert has_finite_weights(state, fabric._engine) == (value == 3e38)


def test_a_running_variance_counts_as_a_weight():
    norm = nn.BatchNorm1d(2)
    norm.running_var[0] = torch.nan
    assert not has_finite_weights({"model": nn.Sequential(norm)}, alone()._checkpointer_for({}).engine)


@on_ranks(["single", "fsdp3"])
def test_nan_weights_do_not_replace_a_checkpoint(fabric, tmp_path):
    model, path = fabric.setup(tiny_lm()), tmp_path / "last"
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters()))
    weight = shards.to_local(optimizer.param_groups[0]["params"][0].detach())
    weight[0, 0] = -torch.inf  # a mask
    for _ in range(2):
        fabric.save(path, {"model": model})
    best = fabric.full_state_dict(model)

    weight[0, 0] = torch.nan
    for state in ({"model": model}, {"model": model.state_dict()}):
        with pytest.raises(CheckpointError, match=r"(?s)hold NaN.*last\.refused"):
            fabric.save(path, state)
    fabric.save(tmp_path / "new", {"model": model})
    fabric.save(tmp_path / "new", {"model": best, "loss": torch.tensor(torch.nan)})
    fabric.load(path, {"model": model})
    assert not any(shards.to_local(parameter).isnan().any() for parameter in model.parameters())
