"""FSDP divides each parameter along a dimension that leaves little padding, and nothing else depends on which."""

import torch
from torch import nn

from tests_fabric.helpers.gpt import mesh_job
from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, on_ranks, seeded, weights


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"few": (2, 48, 16), "last": (4, 20, 24), "nearly": (62, 24), "none": (2, 32, 32), "small": (2, 6)}
        self.values = nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})
        for parameter in self.values.values():
            nn.init.normal_(parameter)

    def forward(self, x):
        return sum((parameter * x).sin().mean() for parameter in self.values.values())


@on_ranks(["fsdp3"])
def test_the_first_dimension_is_kept_unless_another_saves_padding(fabric):
    with fabric.init_module(empty_init=True):
        model = Stacked()
    model = fabric.setup(model)
    dims = {name: parameter.placements[0].dim for name, parameter in model.values.items()}
    assert dims == {"few": 1, "last": 2, "nearly": 0, "none": 0, "small": 0}
    nn.init.normal_(model.values["last"])
    for values in weights(model).values():  # no rank has drawn another's numbers
        assert len(values.unique()) > 0.99 * values.numel()


def _second_step(fabric, path, saves):
    with seeded(0):
        model = Stacked()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3))
    state = {"model": model, "optimizer": optimizer}

    def step():
        optimizer.zero_grad()
        fabric.backward(model(torch.ones((), device=fabric.device)))
        optimizer.step()

    if saves:
        step()
        fabric.save(path, state)
    else:
        fabric.load(path, state)
    step()
    return weights(model)


def test_they_train_and_resume_as_in_one_process(tmp_path):
    expected = JOBS["single"].run(_second_step, tmp_path / "single", saves=True)[0]
    saved = JOBS["fsdp3"].run(_second_step, tmp_path / "sharded", saves=True)[0]
    assert_close(saved, expected)
    assert_same(JOBS["fsdp3"].run(_second_step, tmp_path / "sharded", saves=False)[0], saved)
    assert_close(JOBS["fsdp2"].run(_second_step, tmp_path / "sharded", saves=False)[0], expected)


def _gathered_again(fabric):
    for features in (2, 10):  # a tensor rank has 1 or 5 rows, for FSDP to divide between two
        with seeded(0):
            model = nn.Sequential(nn.Linear(3, features), nn.Linear(features, 3))
        expected = weights(model)
        model = fabric.setup(model)
        with fabric.full_parameters(model):
            assert_same(weights(model), expected)
        state = fabric.full_state_dict(model)
        if fabric.is_global_zero:
            assert_same(dict(state), expected)


def test_uneven_shards_of_a_split_layer_are_gathered_in_order():
    """torch 2.9's own `full_tensor` gets these wrong."""
    mesh_job("shard=2,tensor=2", tensor_plan={"0": "colwise", "1": "rowwise"}).run(_gathered_again)
