"""A load that fails leaves every object as it was, and a resume that finds nothing says when that looks wrong."""

import collections
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric.errors import CheckpointError
from tests_fabric.helpers.checkpoints import alone, both_kinds, new_state, train
from tests_fabric.helpers.harness import assert_same, on_ranks, weights, whole


class Refusing(nn.Module):
    """Changes itself in several ways, and then refuses."""

    def __init__(self, value):
        super().__init__()
        self.linear, self.note = nn.Linear(2, 2), value
        self.register_buffer("counts", torch.full((value,), value))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.counts = torch.empty_like(state_dict[f"{prefix}counts"])
        super()._load_from_state_dict(state_dict, prefix, *args)


class Locked(collections.UserDict):
    def __setitem__(self, key, value):
        if key in self:
            refuse()
        super().__setitem__(key, value)


class OwnLoading(torch.optim.SGD):
    refuses = False

    def load_state_dict(self, state_dict):
        for entry in self.state.values():
            entry["momentum_buffer"].zero_()
        super().load_state_dict(state_dict)
        if self.refuses:
            self.refuses = False
            refuse()


def refuse(*args):
    raise ValueError("refused")


def refuse_once():
    """A hook that refuses the checkpoint, and then takes the earlier state back."""
    calls = iter([refuse])
    return lambda *args: next(calls, lambda: None)()


def everything(fabric, seed, steps):
    state = train(fabric, new_state(fabric, seed), steps)
    extra = nn.Parameter(torch.full((2,), float(seed)))
    own = OwnLoading([extra], lr=0.1 * steps, momentum=0.9)
    extra.grad = torch.ones(2) * steps
    own.step()
    state |= {"generator": torch.Generator().manual_seed(seed), "custom": Refusing(steps), "extra": extra}
    return state | {"own": own, "history": [seed] * steps}


def snapshot(state):
    found = {key: copy.deepcopy(state[key]) for key in ("step", "history", "extra")}
    for key in ("optimizer", "own"):
        entries = state[key].state.values()
        found[key] = [{name: whole(value) for name, value in entry.items()} for entry in entries]
        found[key].append(state[key].param_groups[0]["lr"])
    custom = state["custom"]
    found["custom"] = custom.note, custom.counts.clone(), weights(custom.linear)
    return found | {"model": weights(state["model"]), "random": [state["generator"].get_state(), torch.get_rng_state()]}


@on_ranks(["single", "zero2", "fsdp3"])
def test_a_failure_in_any_object_on_one_rank_changes_none(fabric, tmp_path):
    saved = everything(fabric, seed=0, steps=2)
    fabric.checkpoint(tmp_path, saved, step=2)
    expected = snapshot(saved)
    faults = [
        lambda state: state["optimizer"].register_load_state_dict_post_hook(refuse_once()),
        lambda state: state["custom"].register_load_state_dict_post_hook(refuse_once()),
        lambda state: state["model"].blocks[1].register_load_state_dict_pre_hook(refuse_once()),
        lambda state: setattr(state["own"], "refuses", True),
    ]
    for fault in faults:
        state = everything(fabric, seed=5, steps=1)
        if fabric.global_rank == fabric.world_size - 1:
            fault(state)
        before = snapshot(state)
        with pytest.raises(CheckpointError, match="refused"):
            fabric.resume(tmp_path, state)
        assert_same(snapshot(state), before)
        train(fabric, state, 2)
    fabric.resume(tmp_path, state := everything(fabric, seed=5, steps=1))
    assert_same(snapshot(state), expected)


class Refuses:
    def state_dict(self):
        return {"is_saved": False}

    def load_state_dict(self, state):
        if state["is_saved"]:
            refuse()


def fail_to_load(fabric, path, saved, live):
    fabric.save(path, {"entry": saved, "last": {"is_saved": True}})
    with pytest.raises(CheckpointError, match="refused"):
        fabric.load(path, {"entry": live, "last": Refuses()})


def test_a_loader_whose_loop_was_left_begins_its_next_epoch(tmp_path):
    def next_pass(after_failed_load):
        fabric = alone()
        fabric.seed_everything(0)
        loader = fabric.setup_dataloader(DataLoader(range(8), batch_size=2, shuffle=True))
        at_start = loader.state_dict()
        for _ in zip(range(2), loader, strict=False):
            pass
        if after_failed_load:
            fail_to_load(fabric, tmp_path / "a", at_start, loader)
        return [batch.tolist() for batch in loader]

    assert next_pass(after_failed_load=True) == next_pass(after_failed_load=False)


class LazyAverage:
    """Takes what it is given, and never drops an entry."""

    def __init__(self):
        self.shadow, self.best, self.history = {}, None, []

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        self.shadow.update(state["shadow"])
        self.best = state["best"] or self.best
        self.history += state["history"]


def test_an_object_that_does_not_take_its_state_back_gets_a_warning(tmp_path):
    saved = {"shadow": {"weight": torch.ones(2)}, "best": 0.5, "history": []}
    with pytest.warns(UserWarning, match="the LazyAverage has kept entries"):
        fail_to_load(alone(), tmp_path / "a", saved, LazyAverage())

    model = nn.Linear(1, 1)
    model.register_load_state_dict_post_hook(refuse)
    with pytest.warns(UserWarning, match="did not take its earlier state back.*refused"):
        fail_to_load(alone(), tmp_path / "a", nn.Linear(1, 1), model)


def test_a_container_that_refuses_a_value_leaves_a_partial_load_and_says_so(tmp_path):
    alone().save(tmp_path / "a", {"locked": {"first": 1}})
    with pytest.raises(CheckpointError, match="partly loaded.*refused"):
        alone().load(tmp_path / "a", {"locked": Locked(first=0)})


@pytest.mark.filterwarnings("error")
def test_keys_and_shapes_that_a_modules_own_code_does_not_mend_are_undone(tmp_path):
    def build(width=2, **options):
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(width, **options))

    alone().save(tmp_path / "a", {"model": build()})
    for model, match in ((build(3), "size mismatch for 1.weight"), (build(affine=False), "unexpected keys.*1.weight")):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CheckpointError, match=match):
            alone().load(tmp_path / "a", {"model": model})
        assert_same(model.state_dict(), before)


def stepped(fabric, kind, width=4, **options):
    model = nn.Linear(width, 4)
    model, optimizer = fabric.setup(model, kind(model.parameters(), 0.1, **options))
    fabric.backward(model(torch.ones(width)).sum())
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@both_kinds
def test_the_state_of_another_optimizer_without_strict(kind, tmp_path):
    fabric = alone(kind)
    fabric.save(tmp_path / "a", stepped(fabric, torch.optim.SGD, momentum=0.9))
    state = stepped(fabric, torch.optim.AdamW)
    before = weights(state["model"]), copy.deepcopy(state["optimizer"].state_dict())
    with pytest.raises(CheckpointError):
        fabric.load(tmp_path / "a", state, strict=False)
    assert_same(weights(state["model"]), before[0])
    assert_same(state["optimizer"].state_dict()["state"], before[1]["state"])
    assert state["optimizer"].state_dict()["param_groups"] == before[1]["param_groups"]

    fabric.save(tmp_path / "a", stepped(fabric, torch.optim.SGD))  # which has no state, and so loads
    fabric.load(tmp_path / "a", state, strict=False)
    fabric.backward(state["model"](torch.ones(4)).sum())
    state["optimizer"].step()


def test_gradients_of_another_shape(tmp_path):
    fabric = alone()
    saved = stepped(fabric, torch.optim.SGD)
    fabric.backward(saved["model"](torch.ones(4)).sum())
    fabric.save(tmp_path / "a", {"optimizer": saved["optimizer"], "step": 1})
    state = {"optimizer": stepped(fabric, torch.optim.SGD, width=3)["optimizer"], "step": 0}
    with pytest.raises(CheckpointError, match=r"gradients.*\[4, 4\] there"):
        fabric.load(tmp_path / "a", state)
    assert state["step"] == 0


def test_resume_refuses_a_dangling_link(tmp_path):
    (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
    for folder in (tmp_path / "runs", tmp_path / "runs" / "demo"):
        with pytest.raises(CheckpointError, match="runs is a link to .*unmounted"):
            alone().resume(folder, {})
    (tmp_path / "checkpoint-00000002.ckpt").symlink_to(tmp_path / "unmounted")
    with pytest.warns(UserWarning, match="a link to nothing"), pytest.raises(CheckpointError, match="2.ckpt is a link"):
        alone().resume(tmp_path, {})


def test_resume_refuses_a_run_that_was_copied_without_its_manifests(tmp_path):
    for step in (1, 2):
        alone("folder").checkpoint(tmp_path, {"n": step}, step=step)
    for manifest in tmp_path.glob("*/manifest.json"):
        manifest.unlink()
    with pytest.warns(UserWarning, match="Passing over"), pytest.raises(CheckpointError, match="Copy the run again"):
        alone().resume(tmp_path, {})


@both_kinds
@pytest.mark.parametrize("name", ["last", "checkpoint-5.ckpt"])
def test_resume_refuses_a_runs_checkpoints_under_other_names(kind, name, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "logs").mkdir()
    for first in ("init.pt", "step_0.ckpt", "pretrained_step_500.pt", "best-epoch=1.ckpt"):
        alone(kind).save(tmp_path / first, {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert alone().resume(tmp_path, {}) is None and alone().resume(tmp_path / "new", {}) is None
    alone(kind).save(tmp_path / name, {"n": 1})
    with pytest.raises(CheckpointError, match=f"holds {name}, .*fabric.load"):
        alone().resume(tmp_path, {})
    fabric = alone()
    fabric.load(tmp_path / name, state := {"n": 0})
    assert fabric.resume(tmp_path, state) is None and state == {"n": 1}
