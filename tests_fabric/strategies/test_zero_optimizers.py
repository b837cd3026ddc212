"""ZeRO shards the optimizers that it knows or is told of, and never passes one rank's shard off as the whole state."""

import copy
import warnings
from functools import partial

import pytest
import torch

from fabric._parallel.optimizers.known_classes import is_per_parameter
from fabric.errors import CheckpointError, ConfigError, UsageError
from fabric.strategies import ZeROStrategy
from tests_fabric.helpers.comparing import assert_as_plain, fit, mlp, set_up
from tests_fabric.helpers.harness import Job, assert_same, on_ranks
from tests_fabric.loops.optimizers import Lookahead


class Preset(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01)


class NormalizesLater(torch.optim.SGD):
    steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        gradients = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        if self.steps > 2:
            torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients).item())
        super().step()


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                p.sub_(self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.5).tanh(), alpha=0.1)


def test_which_optimizers_are_known():
    Preset(mlp().parameters())  # after which torch has put a `step` into the class
    assert all(map(is_per_parameter, (torch.optim.Adafactor, torch.optim.Muon, Preset)))
    namesake = type("AdamW", (NormalizesLater,), {})
    assert not any(map(is_per_parameter, (NormalizesLater, Sign, Lookahead, namesake, torch.optim.LBFGS)))
    assert is_per_parameter(pytest.importorskip("transformers.optimization").Adafactor)


@on_ranks(["zero3"])
def test_any_other_stays_whole_and_right_with_no_warning(fabric):
    def loop(fabric):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            model, optimizer = set_up(fabric, mlp(), partial(NormalizesLater, lr=0.5))
        return fit(fabric, model, optimizer)

    assert_as_plain(fabric, loop)


def _train_per_parameter(fabric):
    def loop(own):
        model, optimizer = set_up(own, mlp(), Sign)
        fit(own, model, optimizer)
        assert (len(optimizer.state) < 6) == (own is fabric)
        return model

    assert_as_plain(fabric, loop)
    with pytest.raises(ConfigError, match="Lookahead has a layout of its own"):
        set_up(fabric, mlp(), Lookahead)


def test_the_user_may_say_that_an_optimizer_is_per_parameter():
    Job(partial(ZeROStrategy, per_parameter=True), 3).run(_train_per_parameter)


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


@on_ranks(["zero3"])
def test_a_save_has_all_the_state_and_another_ranks_shard_is_refused(fabric, tmp_path):
    model, optimizer = set_up(fabric, mlp(), Preset)
    fit(fabric, model, optimizer)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    fabric.save(tmp_path / "a", {"holder": Holder(optimizer), "by hand": [optimizer.state_dict()]})
    whole = torch.load(tmp_path / "a")["holder"]
    assert list(whole["state"]) == list(range(6))
    assert_same(torch.load(tmp_path / "a")["by hand"][0]["state"], whole["state"])
    fabric.load(tmp_path / "a", {"holder": Holder(optimizer)})
    optimizer.load_state_dict(whole)

    own = optimizer.state_dict()
    with pytest.raises(UsageError, match="only the state that this rank keeps"):
        [entry["exp_avg"] for entry in own["state"].values()]
    shard = fabric.broadcast(own | {"state": {key: entry for key, entry in own["state"].items() if entry}})
    if not fabric.is_global_zero:
        with pytest.raises(CheckpointError, match="another rank's shard"):
            optimizer.load_state_dict(shard)
    torch.save(shard, tmp_path / f"written by {fabric.global_rank}")
    with pytest.raises(CheckpointError, match="rank 0's shard"):
        fabric.load_raw(tmp_path / "written by 0", optimizer)
