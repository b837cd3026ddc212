"""Optimizers that are not torch's own save and resume exactly."""

import torch
from torch import nn

from tests_fabric.helpers.harness import JOBS, assert_close, assert_same, on_ranks, seeded, weights, whole


class Stacked(torch.optim.Optimizer):
    """Has one momentum for all parameters, and a statistic whose reduction is still owed."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        gradients = torch.stack([parameter.grad for parameter in parameters])
        state = self.state[parameters[0]]
        state["momentum"] = state["momentum"].lerp_(gradients, 0.1) if state else gradients.clone()
        state["columns"] = gradients.sum(1)
        for index, parameter in enumerate(parameters):
            parameter.add_(state["momentum"][index], alpha=-0.1)


class Wrapper(torch.optim.Optimizer):
    """Skips the base constructor, has a state dict of its own shape, and makes its state at the first step."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.02)
        self.defaults, self.state, self.slow = self.inner.defaults, {}, []

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        self.slow = self.slow or [parameter.detach().clone() for parameter in parameters]
        self.inner.step()
        for parameter, slow in zip(parameters, self.slow, strict=True):
            parameter.lerp_(slow.lerp_(parameter, 0.5), 0.5)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.slow = state["slow"]


def build(fabric, kind):
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model = fabric.setup_module(model)
    return {"model": model, "optimizer": fabric.setup_optimizers(kind(model.parameters()))}


def train(fabric, state):
    for _ in range(2):
        fabric.backward(state["model"](torch.arange(4.0, device=fabric.device)).square().mean())
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return weights(state["model"])


def save_and_resume(fabric, folder):
    ends = {}
    for kind in (Stacked, Wrapper):
        train(fabric, state := build(fabric, kind))
        fabric.save(folder / kind.__name__, state)
        fabric.load(folder / kind.__name__, resumed := build(fabric, kind))
        ends[kind.__name__] = train(fabric, state)
        assert_same(train(fabric, resumed), ends[kind.__name__])
    return ends


def go_on(fabric, folder):
    ends = {}
    for kind in (Stacked, Wrapper):
        fabric.load(folder / kind.__name__, state := build(fabric, kind))
        if kind is Stacked:
            (loaded,) = state["optimizer"].state.values()
            if fabric.strategy.shards_model:
                assert loaded["momentum"].placements[-1].is_shard(1)
            else:
                assert type(loaded["momentum"]) is torch.Tensor
            ends["columns"] = whole(loaded["columns"])
        ends[kind.__name__] = train(fabric, state)
    return ends


@on_ranks(["ddp2", "fsdp2-full", "cuda", "cuda-fsdp2"])
def test_unusual_optimizers_resume_exactly(fabric, tmp_path):
    save_and_resume(fabric, tmp_path)


def test_their_sharded_state_goes_on_under_other_layouts(tmp_path):
    JOBS["single"].run(save_and_resume, tmp_path / "single")
    expected = JOBS["single"].run(go_on, tmp_path / "single")[0]
    JOBS["fsdp2"].run(save_and_resume, tmp_path)
    for name in ("single", "fsdp3", "hybrid2x2"):
        assert_close(JOBS[name].run(go_on, tmp_path)[0], expected)


@on_ranks(["slowmo2"])
def test_slowmo_averages_optimizer_state_by_key(fabric, tmp_path):
    heads = nn.ModuleList(nn.Linear(2, 1, bias=False) for _ in range(3))
    model, optimizer = fabric.setup(heads, torch.optim.Adam(heads.parameters(), betas=(0.0, 0.0)))
    gradients = [{0: 1.0, 2: 10.0}, {1: 100.0, 2: 20.0}][fabric.global_rank]
    fabric.backward(sum(model[head].weight.sum() * gradient for head, gradient in gradients.items()))
    optimizer.step()
    fabric.save(tmp_path / "a", {"model": model, "optimizer": optimizer})
    saved = torch.load(tmp_path / "a")["optimizer"]["state"]
    assert {head: state["exp_avg"][0, 0].item() for head, state in saved.items()} == {0: 1, 1: 100, 2: 15}
    assert [state["step"].item() for state in saved.values()] == [1, 1, 1]
