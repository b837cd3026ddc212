"""What is saved of a state, and how it is put back."""

import argparse
import collections
import copy
import gc
import random
import warnings
import weakref
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError, CheckpointKeyError, ConfigError, UsageError
from tests_fabric.helpers.checkpoints import alone, both_kinds, contents, new_state, plain_state, train
from tests_fabric.helpers.harness import assert_same, tiny_lm, weights


class Counter:
    def __init__(self, count=0):
        self.count, self.name = count, "counter"

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        self.count = state["count"]
        if self.count < 0:
            raise ValueError("negative count")


@both_kinds
def test_nested_state_is_restored_in_place(kind, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return {
            "gan": {"nets": [nn.Linear(2, 2), (nn.BatchNorm1d(2), torch.rand(2))], "epoch": seed},
            "alpha": torch.rand(3, requires_grad=True),
            "counter": Counter(seed),
            "generator": torch.Generator().manual_seed(seed),
            "history": {"loss": [0.5] * seed, "best": torch.rand(())},
        }

    def parts(state):
        net, (norm, loose) = state["gan"]["nets"]
        history = state["history"]
        return [state["gan"], net.weight, norm, loose, state["alpha"], history, history["loss"], history["best"]]

    saved, state, fabric = build(1), build(2), alone(kind)
    saved["gan"]["nets"][1][0](torch.rand(4, 2))
    before = parts(state)
    fabric.save(tmp_path / "a", saved)
    assert fabric.load(tmp_path / "a", state) == {}
    assert all(old is new for old, new in zip(before, parts(state), strict=True))
    assert (state["gan"]["epoch"], state["counter"].count, state["history"]["loss"]) == (1, 1, [0.5])
    for index in (1, 3, 4, 7):
        assert_same(parts(state)[index], parts(saved)[index])
    assert_same(parts(state)[2].state_dict(), parts(saved)[2].state_dict())
    assert_same(state["generator"].get_state(), saved["generator"].get_state())


@both_kinds
@pytest.mark.parametrize("blocking", [True, False])
def test_values_of_every_sort_come_back(kind, blocking, tmp_path):
    tensors = {
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "turned": torch.arange(6.0).view(2, 3).T,
        "slice": torch.arange(100)[10:20:3],
        "expanded": torch.ones(1).expand(4),
        "types": [torch.ones(2, dtype=dtype) for dtype in (torch.bool, torch.bfloat16, torch.complex64)],
        "sparse": torch.eye(3).to_sparse(),
        "computed": torch.ones(2, requires_grad=True) * 2,
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1), 1: torch.ones(2), "1": torch.ones(3)},
    }
    plain = {"none": None, "é": "ü", 7: (1, [2.5], {}), "size": torch.Size([2]), "count": collections.Counter("aab")}
    fabric = alone(kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*weights_only")
        fabric.save(tmp_path / "a", tensors | plain, blocking=blocking)
    loaded = fabric.load(tmp_path / "a")
    assert_same({key: loaded.pop(key) for key in tensors}, tensors)
    assert loaded == plain and list(map(type, loaded.values())) == list(map(type, plain.values()))


@both_kinds
def test_values_that_begin_as_one_object_each_get_their_own(kind, tmp_path):
    fabric, model, best = alone(kind), tiny_lm(1), weights(tiny_lm(2))
    fabric.save(
        tmp_path / "a", {"best": best, "model": model, "a": torch.ones(1), "b": torch.zeros(1), "c": [[1], [2]]}
    )
    fresh, shared = tiny_lm(3), torch.full((1,), 5.0)
    state = {"best": fresh.state_dict(), "model": fresh, "a": shared, "b": shared, "c": [[0]] * 2}
    fabric.load(tmp_path / "a", state)
    assert_same((weights(fresh), dict(state["best"])), (weights(model), best))
    assert (state["a"].item(), state["b"].item(), state["c"]) == (1, 0, [[1], [2]])


@both_kinds
def test_leftovers(kind, tmp_path):
    fabric = alone(kind)
    state = train(fabric, new_state(fabric), 1)
    fabric.save(tmp_path / "a", state | {"more": {"net": nn.Identity(), "note": "x"}})
    left = fabric.load(tmp_path / "a", {"model": tiny_lm(), "more": {"net": nn.Identity()}})
    assert (list(left), left["more"]) == (["optimizer", "step", "more"], {"note": "x"})
    assert_same(left["optimizer"]["state"], contents(state)["optimizer"])
    assert list(fabric.load(tmp_path / "a")) == ["model", "optimizer", "step", "more"]


@both_kinds
def test_a_load_accepts_what_the_filter_of_a_save_has_left_out(kind, tmp_path):
    fabric, model, counter = alone(kind), tiny_lm(1), Counter(4)
    keep = {"model": lambda name, _: "up" in name, "counter": lambda name, _: name == "count", "n": lambda *_: False}
    fabric.save(tmp_path / "a", {"model": model, "counter": counter, "n": 1}, filter=keep)
    assert counter.name == "counter"
    assert fabric.load(tmp_path / "a", {"model": tiny_lm()}, strict=False) == {"counter": {"count": 4}}
    state = {"model": tiny_lm(2), "n": 5}
    state["model"].frozen = model.frozen
    fabric.load(tmp_path / "a", state)
    mixed = weights(tiny_lm(2)) | {
        name: value for name, value in weights(model).items() if "up" in name or "frozen" in name
    }
    assert_same((weights(state["model"]), state["n"]), (mixed, 5))
    with pytest.raises(CheckpointKeyError, match="No key of .* is one of the model"):
        fabric.load_raw(tmp_path / "a", model, strict=False)


def test_keys_that_a_modules_own_code_renames_count_as_matching(tmp_path):
    def drop_prefix(module, entries, *_):
        entries.update({key.removeprefix("old."): entries.pop(key) for key in list(entries)})

    model = torch.nn.Linear(1, 1, bias=False)
    model.register_load_state_dict_pre_hook(drop_prefix)
    for prefix in ("old", "other"):
        torch.save({f"{prefix}.weight": torch.full((1, 1), 7.0)}, tmp_path / prefix)
    alone().load_raw(tmp_path / "old", model, strict=False)
    assert model.weight.item() == 7
    with pytest.raises(CheckpointKeyError, match="No key of"):
        alone().load_raw(tmp_path / "other", model, strict=False)


@both_kinds
@pytest.mark.filterwarnings("error")
def test_a_scripts_usual_values_load_and_other_objects_need_permission(kind, tmp_path):
    fabric, allowed = alone(kind), set(torch.serialization.get_safe_globals())
    scalars = [np.mean([0.5, 1.0]), np.float32(2), np.int64(3), np.bool_(True), np.str_("é"), torch.__version__]
    usual = {"args": argparse.Namespace(lr=1, out=Path("x")), "scalars": scalars}
    fabric.save(tmp_path / "a", usual)
    loaded = fabric.load(tmp_path / "a")
    assert loaded == usual and list(map(type, loaded["scalars"])) == list(map(type, scalars))
    assert set(torch.serialization.get_safe_globals()) == allowed

    fabric.save(tmp_path / "a", odd := {"ratio": Fraction(1, 3)})
    with pytest.raises(CheckpointError, match="fractions.Fraction.*weights_only=False"):
        fabric.load(tmp_path / "a")
    assert fabric.load(tmp_path / "a", weights_only=False) == odd


@both_kinds
def test_random_state_and_loss_scale_come_back_only_with_an_optimizer(kind, tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def loss_scale(fabric, state):
        state["optimizer"].zero_grad()
        loss = state["model"].embed.weight.sum()
        loss.retain_grad()
        fabric.backward(loss)
        return loss.grad.item()

    fabric = alone(kind, precision="16-mixed")
    state = new_state(fabric)
    fabric.backward(state["model"].embed.weight.sum() * torch.inf)
    state["optimizer"].step()
    fabric.save(tmp_path / "a", state)
    expected = draw()
    fabric = alone(kind, precision="16-mixed")
    state = new_state(fabric)
    fabric.load(tmp_path / "a", {"model": state["model"]})
    assert draw() != expected and loss_scale(fabric, state) == 2**16
    fabric.load(tmp_path / "a", state)
    assert draw() == expected and loss_scale(fabric, state) == 2**15


def test_a_state_with_no_optimizer_is_saved_as_given(tmp_path):
    alone().save(tmp_path / "a", {"model": tiny_lm(), "n": 1})
    saved = torch.load(tmp_path / "a", weights_only=True)
    assert_same(saved, {"model": tiny_lm().state_dict(), "n": 1})
    assert saved["model"]._metadata == tiny_lm().state_dict()._metadata


@both_kinds
def test_an_object_that_refuses_its_state_leaves_everything_as_it_was(kind, tmp_path):
    fabric = alone(kind)
    fabric.save(tmp_path / "a", {"model": tiny_lm(1), "n": 1, "good": Counter(1), "bad": Counter(-1)})
    state = {"model": tiny_lm(2), "n": 2, "good": Counter(2), "bad": Counter(2)}
    with pytest.raises(CheckpointError, match=r"state\['bad'\].*negative count"):
        fabric.load(tmp_path / "a", state)
    assert (state["n"], state["good"].count, state["bad"].count) == (2, 2, 2)
    assert_same(weights(state["model"]), weights(tiny_lm(2)))


@both_kinds
def test_an_optimizer_keeps_its_own_kernels_and_memory_format(kind, tmp_path):
    def run(steps, path=None, **options):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), **options)}
        if path:
            alone(kind).load(path, state)
        for _ in range(steps):
            model.zero_grad()
            model(torch.arange(18.0).view(1, 2, 3, 3)).square().sum().backward()
            state["optimizer"].step()
        return state

    state = run(1, fused=True)
    state["optimizer"].param_groups[0].update(capturable=True)  # as on a GPU
    alone(kind).save(tmp_path / "a", state, blocking=False).result()
    resumed = run(2, tmp_path / "a", fused=True)
    assert not resumed["optimizer"].param_groups[0]["capturable"]
    assert_same(weights(resumed["model"]), weights(run(3, fused=True)["model"]))


def test_modules_with_loading_code_of_their_own(tmp_path):
    class Adapter(nn.Linear):
        def state_dict(self):
            return {"bias": self.bias.detach()}

        def load_state_dict(self, state, strict):
            self.bias.data.copy_(state["bias"])

    class Growing(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("bank", torch.rand(size))

        def _load_from_state_dict(self, state, prefix, *args):
            self.bank = state[prefix + "bank"].clone()

    saved = {"adapter": Adapter(2, 2), "growing": Growing(5), "lazy": nn.Linear(3, 2)}
    state = {"adapter": Adapter(2, 2), "growing": Growing(1), "lazy": nn.LazyLinear(2)}
    alone().save(tmp_path / "a", saved)
    alone().load(tmp_path / "a", state)
    assert_same(*({key: dict(module.state_dict()) for key, module in one.items()} for one in (state, saved)))


def test_a_meta_model_is_filled_without_inventing_ties_and_is_never_saved(tmp_path):
    fabric, expected = alone(), train(None, plain_state(), 1)
    fabric.save(tmp_path / "a", expected)
    with torch.device("meta"):
        model = tiny_lm()
        model.head.weight = nn.Parameter(torch.empty(11, 8))
    with pytest.raises(UsageError, match="embed.weight.*meta device"):
        fabric.save(tmp_path / "b", {"model": model})
    fabric.load(tmp_path / "a", {"model": model})
    assert_same(weights(model), weights(expected["model"]))
    assert model.head.weight.data_ptr() != model.embed.weight.data_ptr()


def test_load_raw_takes_an_optimizer(tmp_path):
    fabric, expected = alone(), train(None, plain_state(), 2)
    torch.save(expected["optimizer"].state_dict(), tmp_path / "a")
    state = new_state(fabric)
    fabric.load_raw(tmp_path / "a", state["optimizer"])
    assert_same(contents(state)["optimizer"], contents(expected)["optimizer"])


def test_a_load_keeps_no_copy_alive(tmp_path):
    seen, model = [], nn.Linear(2, 2)
    alone().save(tmp_path / "a", {"model": copy.deepcopy(model)})
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.append(weakref.ref(state["weight"])))
    gc.disable()
    try:
        alone().load(tmp_path / "a", {"model": model})
        assert seen[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda f: f.save({"n": 1}, "a"), "dict|path comes first"),
        (lambda f: f.save("", {}), "Expected a path"),
        (lambda f: f.save("a", tiny_lm()), "must be a dict, but is a TinyLM"),
        (lambda f: f.save("a", {"__fabric__": 1}), "fabric's own"),
        (lambda f: f.save("a", {"n": 1}, filter={"m": print}), "'m', which the state lacks"),
        (lambda f: f.save("a", {"n": 1}, filter=print), "filter=.* is not valid"),
        (lambda f: f.save("a.safetensors", {}), "fabric consolidate"),
        (lambda f: f.save(Path("memory://a/b"), {}), "lost a slash"),
        (lambda f: f.save("nosuch://a/b", {}), "nosuch"),
        (lambda f: f.checkpoint("a", {}, step=-1), "step"),
        (lambda f: f.checkpoint("a", {}, step=1, keep=0), "keep"),
        (lambda f: f.load("a", tiny_lm()), "must be a dict"),
        (lambda f: f.load_raw("a", {}), "module or an optimizer"),
    ],
)
def test_bad_arguments(call, match, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=match):
        call(alone())
    assert not list(tmp_path.iterdir())
