"""A save may leave things out. A strict load accepts exactly those."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fabric.errors import CheckpointError, CheckpointKeyError, ConfigError, UsageError
from tests_fabric.helpers.checkpoints import alone, both_kinds, new_state, run, train
from tests_fabric.helpers.harness import JOBS, assert_same, on_ranks, tiny_lm, weights

TRAINED = {"model": lambda name, value: value.requires_grad}


@on_ranks(["single", "zero2", "fsdp3"])
def test_a_resume_without_the_frozen_weights_is_exact(fabric, tmp_path):
    state = train(fabric, new_state(fabric), 2)
    fabric.checkpoint(tmp_path, state, step=2, filter=TRAINED, blocking=False).result()
    saved = fabric.load(max(tmp_path.glob("checkpoint-*")))["model"]
    assert weights(state["model"]).keys() - saved.keys() == {"frozen.weight", "frozen.bias"}

    resumed = new_state(fabric)
    assert fabric.resume(tmp_path, resumed) == 2
    assert_same(weights(train(fabric, resumed, 4)["model"]), weights(train(fabric, state, 4)["model"]))


def _save_adapter(fabric, folder):
    fabric.checkpoint(folder, {"model": fabric.setup(tiny_lm())}, step=1, filter=TRAINED)


def _resume_on_each_base(fabric, folder):
    for model in (tiny_lm(), tiny_lm().double()):
        assert fabric.resume(folder, {"model": fabric.setup(model)}) == 1
    model = fabric.setup(tiny_lm(1))
    with pytest.raises(CheckpointError, match=r"2 of them had other values.*state\['model'\]\['frozen.weight'\]"):
        fabric.resume(folder, {"model": model})
    assert_same(weights(model), weights(tiny_lm(1)))


def test_other_frozen_weights_are_refused_however_they_are_sharded(tmp_path):
    JOBS["hybrid2x2"].run(_save_adapter, tmp_path)
    for job in ("single", "fsdp3"):
        JOBS[job].run(_resume_on_each_base, tmp_path)


def test_frozen_weights_that_another_entry_brings_are_not_compared(tmp_path):
    saved, model = tiny_lm(), tiny_lm(1)
    alone().checkpoint(tmp_path, {"model": saved, "base": saved.frozen}, step=1, filter=TRAINED)
    alone().resume(tmp_path, {"model": model, "base": model.frozen})
    assert_same(weights(model), weights(saved))


def test_frozen_weights_may_be_left_out_of_a_block_with_activation_checkpointing(tmp_path):
    def build(bias):
        model = tiny_lm()
        model.blocks[0].up.weight.requires_grad_(False)
        nn.init.constant_(model.blocks[0].up.bias, bias)
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        return model

    alone().save(tmp_path / "a", {"model": build(1.0)}, filter=TRAINED)
    assert "blocks.0.up.weight" not in torch.load(tmp_path / "a")["model"]
    alone().load(tmp_path / "a", {"model": (model := build(2.0))})
    assert_same(weights(model), weights(build(1.0)))


class Counters:
    def __init__(self, start):
        self.seen, self.best = start, start

    def state_dict(self):
        return {"seen": self.seen, "best": self.best}

    def load_state_dict(self, state):
        self.seen, self.best = state["seen"], state["best"]


@both_kinds
def test_what_was_left_out_of_any_kind_of_entry_keeps_its_value(kind, tmp_path):
    def build(n):
        models = {"student": tiny_lm(n), "teacher": tiny_lm(n)}
        return {"models": models, "counters": Counters(n), "notes": {"a": n, "cache": n}, "scratch": n}

    fabric, saved, state = alone(kind), build(1), build(2)
    saved["notes"]["added"], state["notes"]["stale"] = 1, 2
    keep = dict.fromkeys(saved, lambda name, _: name not in ("teacher", "best", "cache", "scratch"))
    fabric.checkpoint(tmp_path, saved, step=1, filter=keep)
    fabric.resume(tmp_path, state)
    assert_same(list(map(weights, state["models"].values())), [weights(tiny_lm(1)), weights(tiny_lm(2))])
    assert state["counters"].state_dict() == {"seen": 1, "best": 2}
    assert (state["notes"], state["scratch"]) == ({"a": 1, "cache": 2, "added": 1}, 2)


@both_kinds
def test_any_other_difference_is_still_an_error(kind, tmp_path):
    fabric = alone(kind)
    fabric.checkpoint(tmp_path, {"model": tiny_lm()}, step=1, filter=TRAINED)
    larger, smaller = tiny_lm(1), tiny_lm(1)
    larger.extra = nn.Linear(2, 2, bias=False)
    del smaller.blocks[1]
    with pytest.raises(CheckpointKeyError, match=r"missing keys \['extra.weight'\]"):
        fabric.resume(tmp_path, {"model": larger})
    with pytest.raises(CheckpointKeyError, match=r"missing keys \[\], unexpected keys \['blocks.1"):
        fabric.resume(tmp_path, {"model": smaller})
    with pytest.raises(CheckpointKeyError, match=r"lacks state\['step'\]"):
        fabric.resume(tmp_path, {"model": tiny_lm(), "step": 0})
    assert_same(larger.embed.weight, tiny_lm(1).embed.weight)


def test_the_record_survives_consolidation_and_plain_torch_reads_the_file(tmp_path):
    pytest.importorskip("click")
    alone("folder").checkpoint(tmp_path, {"model": torch.compile(tiny_lm(), backend="eager")}, step=1, filter=TRAINED)
    run("consolidate", tmp_path / "checkpoint-00000001.shards", "--output", tmp_path / "one.ckpt")
    assert list(torch.load(tmp_path / "one.ckpt", weights_only=True)) == ["model"]
    model = tiny_lm(1)
    with pytest.raises(CheckpointError, match="leaves out frozen weights.*strict=False"):
        alone().load(tmp_path / "one.ckpt", {"model": model})
    alone().load(tmp_path / "one.ckpt", {"model": model}, strict=False)
    assert_same((model.head.weight, model.frozen.weight), (tiny_lm().head.weight, tiny_lm(1).frozen.weight))


@on_ranks(["single", "zero2", "fsdp3"])
def test_leaving_out_a_trained_parameter_is_refused_after_saving_it(fabric, tmp_path):
    state = train(fabric, new_state(fabric), 1)
    fabric.checkpoint(tmp_path, state, step=1, keep=1, filter=TRAINED)
    keep = {"model": lambda name, _: "blocks.0" in name or "head" in name}  # the head is tied to the embedding
    train(fabric, state, 2)
    with pytest.raises(UsageError, match=r"leaves out 4 trained parameter\(s\).*blocks.1.up"):
        fabric.checkpoint(tmp_path, state, step=2, keep=1, filter=keep)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2
    resumed = new_state(fabric)
    assert fabric.resume(tmp_path, resumed) == 2
    assert_same(weights(resumed["model"]), weights(state["model"]))
    with pytest.raises(UsageError, match="leaves out 4 trained.*saved without the filter"):
        fabric.save(tmp_path / "last", state, filter=keep)
    assert_same(dict(fabric.load(tmp_path / "last")["model"]), weights(state["model"]))
    with pytest.raises(UsageError, match=r"state\['models'\]\['student'\]"):
        fabric.checkpoint(tmp_path, {"models": {"student": state["model"]}}, 3, filter={"models": lambda *_: False})


@on_ranks(["single", "zero2"])
def test_weights_that_an_earlier_stage_has_trained_may_be_left_out(fabric, tmp_path):
    state = train(fabric, new_state(fabric), 1)
    model = state["model"]
    model.blocks.requires_grad_(False)
    with pytest.raises(UsageError, match="leaves out"):  # this stage has trained them
        fabric.checkpoint(tmp_path / "first", state, step=1, filter=TRAINED)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.head.parameters()))
    fabric.checkpoint(tmp_path / "second", {"model": model, "optimizer": optimizer}, step=1, filter=TRAINED)


def test_a_filter_for_an_unknown_key_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="'model', which the state lacks"):
        alone().checkpoint(tmp_path, {"net": tiny_lm()}, step=1, filter=TRAINED)
