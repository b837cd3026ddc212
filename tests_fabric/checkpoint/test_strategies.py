"""A checkpoint of any strategy goes on under any other, and plain torch reads it."""

import functools
import itertools
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fabric.errors import CheckpointError, DamagedCheckpointError, MismatchError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.checkpoints import alone, contents, flip, new_state, plain_state, train
from tests_fabric.helpers.harness import (
    JOBS,
    Job,
    assert_close,
    assert_same,
    jobs,
    on_ranks,
    python,
    tiny_lm,
    weights,
    whole,
)

WRITERS = ["single", "ddp2", "zero3", "fsdp2", "fsdp3", "fsdp2-full", "tp2x2-fsdp"]
MORE_WRITERS = ["ddp3", "zero2", "fsdp1", "hybrid2x2", "tp2"]


@functools.cache
def undisturbed(steps):
    return contents(train(None, plain_state(), steps))


def _write(fabric, path):
    fabric.save(path, train(fabric, new_state(fabric), 2))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The path of what a job saved after two steps."""

    @functools.cache
    def write(name):
        JOBS[name].run(_write, path := tmp_path_factory.mktemp("written") / name)
        return path

    return write


def _go_on(fabric, paths, output):
    state = new_state(fabric, seed=5)
    for path in paths:
        state["step"] = 0
        train(fabric, state, 1)  # so that there are gradients and optimizer state to replace
        assert fabric.load(path, state) == {}
        fabric.save(output / path.name, train(fabric, state, 4))


def check_going_on(job, paths, output):
    job.run(_go_on, paths, output)
    for path in paths:
        alone().load(output / path.name, state := plain_state(seed=6))
        assert_close(contents(state), undisturbed(4))


@jobs(["single", "ddp3", "zero2", "fsdp1", "fsdp2", "fsdp3", "cuda", "cuda-fsdp1"])
def test_any_checkpoint_goes_on_under_any_strategy(job, written, tmp_path):
    check_going_on(job, list(map(written, WRITERS)), tmp_path)


@pytest.mark.slow
@jobs(["single", "ddp2", "ddp3", "zero2", "zero3", "fsdp1", "fsdp3", "fsdp2-full", "hybrid2x2", "tp2x2-fsdp"])
def test_more_pairs_of_strategies(job, written, tmp_path):
    check_going_on(job, list(map(written, WRITERS + MORE_WRITERS)), tmp_path)


@pytest.mark.parametrize("name", ["single", "ddp2", "zero3", "fsdp2-full"])
def test_plain_torch_reads_a_full_checkpoint(name, written):
    saved, state = torch.load(written(name), weights_only=True), plain_state(seed=5)
    plain = train(None, plain_state(), 2)["optimizer"].state_dict()
    assert list(saved) == ["model", "optimizer", "step", "__fabric__"]
    assert list(saved["model"]) == list(state["model"].state_dict())
    assert saved["model"]["head.weight"].data_ptr() == saved["model"]["embed.weight"].data_ptr()
    assert saved["optimizer"]["param_groups"] == plain["param_groups"]
    assert_close((saved["model"], saved["optimizer"]["state"]), (undisturbed(2)["model"], plain["state"]))
    state["model"].load_state_dict(saved["model"])
    state["optimizer"].load_state_dict(saved["optimizer"])
    assert_close(contents(train(None, state | {"step": 2}, 4)), undisturbed(4))


@pytest.mark.parametrize("name", ["fsdp3", "tp2x2-fsdp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_reads_a_folder(name, written):
    state = train(None, plain_state(seed=5), 1)
    target = {"model": weights(state["model"]), "optimizer": {"state": state["optimizer"].state_dict()["state"]}}
    dcp.load(target, checkpoint_id=written(name))
    assert_close(target, {"model": undisturbed(2)["model"], "optimizer": {"state": undisturbed(2)["optimizer"]}})


@on_ranks(["single", "ddp2", "fsdp2-full"])
def test_compiling_does_not_show_in_the_keys(fabric, tmp_path):
    def build(seed, where):
        model = tiny_lm(seed)
        if where == "inside":
            model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
        model = fabric.setup(torch.compile(model, backend="eager") if where == "before" else model)
        return torch.compile(model, backend="eager") if where == "after" else model

    for one, other in itertools.pairwise(["before", "inside", "after", "before"]):
        fabric.save(tmp_path / one, {"model": build(1, one)})
        fabric.load(tmp_path / one, state := {"model": build(2, other)})
        fabric.save(tmp_path / "again", state)
        for name in (one, "again"):
            assert_same(torch.load(tmp_path / name, weights_only=True), {"model": tiny_lm(1).state_dict()})
        fabric.barrier()


@on_ranks(["single", "zero2", "fsdp3", "tp2"])
def test_load_raw_fills_an_empty_model_before_or_after_set_up(fabric, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    if fabric.is_global_zero:
        torch.save(tiny_lm().state_dict(), tmp_path / "a.pt")
        safetensors.save_model(tiny_lm(), tmp_path / "a.safetensors")
    fabric.save(tmp_path / "ours", tiny_lm().state_dict())
    for name, early in itertools.product(["a.pt", "a.safetensors", "ours"], [True, False]):
        with fabric.init_module(empty_init=True):
            state = plain_state(seed=5)
        if early:
            fabric.load_raw(tmp_path / name, state["model"])
        state["model"], state["optimizer"] = fabric.setup(state["model"], state["optimizer"])
        if not early:
            fabric.load_raw(tmp_path / name, state["model"])
        assert_close(weights(train(fabric, state, 2)["model"]), undisturbed(2)["model"])


@jobs(["zero2", "fsdp2"])
def test_a_training_state_loads_before_set_up(job, written):
    def scenario(fabric, path):
        with fabric.init_module(empty_init=True):
            state = dict(reversed(plain_state(seed=5).items()))
        fabric.load(path, state)
        state["model"], state["optimizer"] = fabric.setup(state["model"], state["optimizer"])
        return weights(train(fabric, state, 4)["model"])

    assert_close(job.run(scenario, written("fsdp3"))[0], undisturbed(4)["model"])


@on_ranks(["fsdp2"])
def test_an_object_of_the_users_may_hold_sharded_tensors(fabric, tmp_path):
    class Average:
        def __init__(self, model):
            self.values = [parameter.detach().clone() for parameter in model.parameters()]

        def state_dict(self):
            return {"values": self.values}

        def load_state_dict(self, state):
            for value, saved in zip(self.values, state["values"], strict=True):
                value.copy_(saved)

    fabric.save(tmp_path / "a", {"average": Average(fabric.setup(tiny_lm(1)))})
    fabric.load(tmp_path / "a", {"average": (average := Average(fabric.setup(tiny_lm(2))))})
    assert_same(list(map(whole, average.values)), list(map(whole, tiny_lm(1).parameters())))


@on_ranks(["ddp3", "fsdp3"])
def test_damage_that_one_rank_finds_stops_all(fabric, tmp_path):
    state = new_state(fabric)
    for step in (1, 2):
        fabric.checkpoint(tmp_path, train(fabric, state, step) | {"rank": fabric.global_rank}, step=step)
    newest = max(tmp_path.iterdir())
    if fabric.is_global_zero:
        flip(max(newest.glob("*.distcp"), default=newest))
    before = weights(train(fabric, state, 3)["model"])
    with pytest.raises(DamagedCheckpointError, match="checksum"):
        fabric.load(newest, state)
    assert_same(weights(state["model"]), before)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state["rank"] = None
        assert fabric.resume(tmp_path, state) == 1
    assert sum("Passing over" in str(warning.message) for warning in caught) == fabric.is_global_zero
    assert state["rank"] == fabric.global_rank
    assert_close(weights(state["model"]), undisturbed(1)["model"])


@on_ranks(["fsdp2"])
def test_ranks_that_disagree(fabric, tmp_path):
    model = fabric.setup(tiny_lm())
    with pytest.raises(CheckpointError, match="only some ranks gave"):
        fabric.save(tmp_path / "a", {"model": model} if fabric.is_global_zero else {})
    with pytest.raises(MismatchError, match="rank 1 gave .*rank1.*torch.save"):
        fabric.save(tmp_path / f"rank{fabric.global_rank}", {"model": model})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fabric.save(tmp_path / f"at 12-0{fabric.global_rank}", {"model": model})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["at 12-00", "rank0"]


def test_new_ranks_get_fresh_repeatable_seeds(written):
    def draw(fabric, path):
        fabric.load(path, new_state(fabric, seed=fabric.global_rank))
        first = in_a_forward(fabric)
        fabric.load(path, new_state(fabric, seed=7))
        assert in_a_forward(fabric) == first
        return first

    def in_a_forward(fabric):
        return tuple(fabric.setup(torch.nn.Dropout())(torch.ones(64, device=fabric.device)).tolist())

    assert len(set(JOBS["ddp3"].run(draw, written("ddp2")))) == 3


@pytest.mark.cuda
@pytest.mark.parametrize(
    "job",
    [JOBS["cuda"], JOBS["cuda-fsdp1"], Job(functools.partial(FSDPStrategy, state_dict_type="full"), 1, "cuda")],
    ids=["single", "sharded", "full"],
)
def test_a_checkpoint_written_on_cuda_goes_on_with_no_gpu_visible(job, tmp_path):
    job.run(_write, tmp_path / "a")
    script = """if True:
        import os, torch
        from tests_fabric.helpers.checkpoints import alone, contents, new_state, train
        assert not torch.cuda.is_available()
        os.path.isdir("a") or torch.load("a", weights_only=True)
        fabric = alone()
        fabric.load("a", state := new_state(fabric, seed=5))
        torch.save(contents(train(fabric, state, 4)), "end")
    """
    result = python("-c", script, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    assert_close(torch.load(tmp_path / "end"), undisturbed(4), tolerance=1e-4)
