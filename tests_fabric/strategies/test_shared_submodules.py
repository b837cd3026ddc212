"""Blocks that have one submodule in common, as those of peft's VB-LoRA have their bank of vectors."""

import torch
from torch import nn

from fabric._parallel.sharded.wrap_policy import blocks_to_shard
from tests_fabric.helpers.harness import Block, assert_close, on_ranks, seeded, whole


def _model():
    with seeded(0):
        model = nn.Sequential(Block(6), Block(6), Block(6))
    model[1].up = model[0].up
    return model


def test_they_are_left_to_their_parent_unless_the_submodule_is_a_block_too():
    model = _model()
    assert blocks_to_shard(model, None) == [model[2]]
    assert set(model) < set(blocks_to_shard(model, {Block, nn.Linear}))


@on_ranks(["fsdp3"])
def test_they_get_the_gradients_of_one_process(fabric):
    expected, model, x = _model(), fabric.setup(_model()), torch.ones(2, 6)
    expected(x).sum().backward()
    fabric.backward(model(fabric.to_device(x)).sum())
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in expected.parameters()])
