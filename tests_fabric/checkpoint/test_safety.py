"""Kills, full disks, `keep`, `resume` and background saves: a checkpoint is never lost."""

import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import pytest
import torch

from fabric._storage import checksums
from fabric.errors import CheckpointError, CheckpointIOError, CheckpointKeyError, ConfigError, DamagedCheckpointError
from tests_fabric.helpers.checkpoints import alone, both_kinds, contents, flip, new_state, train, tree_of
from tests_fabric.helpers.harness import JOBS, assert_same, on_ranks, python, weights

FORK = multiprocessing.get_context("fork")


def numbered(number, size=20_000):
    return {"n": number, "tensors": [torch.full((size,), number) for _ in range(4)]}


def number_in(fabric, path):
    loaded = fabric.load(path)
    assert_same(loaded, numbered(loaded["n"], len(loaded["tensors"][0])))
    return loaded["n"]


def assert_tidy(folder, kind, checkpoints=1):
    assert len(tree_of(folder)) == checkpoints * {"file": 1, "folder": 5}[kind], tree_of(folder)


def steps_in(folder):
    paths = sorted(folder.glob("checkpoint-????????.*"))
    return [int(path.stem[-8:]) for path in paths if path.suffix != ".superseded"]


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # an import would leave a truncated .pyc for good
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
@both_kinds
def test_sigkill_at_50_random_moments(kind, tmp_path):
    fabric, moments, path, done = alone(kind), random.Random(0), tmp_path / "a", FORK.RawValue("q", 0)
    fabric.save(path, numbered(0))
    start = time.monotonic()
    fabric.save(path, numbered(0))
    took, interrupted = min(time.monotonic() - start, 0.1), 0

    def save_for_ever(first, begun):
        for number in itertools.count(first):
            fabric.save(path, numbered(number))
            done.value = number
            begun.send(None)

    for _ in range(50):
        ours, theirs = FORK.Pipe()
        child = FORK.Process(target=save_for_ever, args=(done.value + 1, theirs), daemon=True)
        child.start()
        theirs.close()
        ours.recv()
        time.sleep(moments.uniform(0, 2 * took))
        child.kill()
        child.join()
        interrupted += len(tree_of(tmp_path)) > {"file": 1, "folder": 5}[kind]
        assert number_in(fabric, path) in (done.value, done.value + 1)
    assert interrupted
    fabric.save(path, numbered(0))
    assert_tidy(tmp_path, kind)


@both_kinds
@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("step", [1, 2], ids=["overwriting", "pruning"])
def test_a_kill_before_each_change_to_the_disk(kind, step, tmp_path):
    """Random moments seldom fall between two renames, so every such gap is tried as well."""
    fabric = alone(kind)

    def save_until(moment):
        count = itertools.count()

        def fatal(function):
            return lambda *args, **kwargs: os._exit(9) if next(count) == moment else function(*args, **kwargs)

        for name in ("fsync", "replace", "remove", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        fabric.checkpoint(folder, numbered(2), step=step, keep=1)

    found = []
    for moment in itertools.count():
        fabric.checkpoint(folder := tmp_path / str(moment), numbered(1), step=1)
        child = FORK.Process(target=save_until, args=(moment,))
        child.start()
        child.join()
        fabric.resume(folder, state := numbered(0))
        assert_same(state, numbered(state["n"]))
        found.append(state["n"])
        fabric.checkpoint(folder, numbered(3), step=3, keep=1)
        assert_tidy(folder, kind)
        if child.exitcode != 9:
            break
    assert child.exitcode == 0 and found == sorted(found) and set(found) == {1, 2}


@both_kinds
def test_a_full_disk(kind, tmp_path, request):
    def fill(folder, number):
        fabric = alone(kind)
        fabric.checkpoint(folder, numbered(1, 100), step=1)
        (path,) = folder.iterdir()
        for save in (
            lambda: fabric.save(path, numbered(2, 2**16)),
            lambda: fabric.checkpoint(folder, numbered(2, 2**16), step=2, keep=1),
        ):
            with pytest.raises(CheckpointIOError, match=f"{folder}.*could not be saved") as caught:
                save()
            assert caught.value.errno == number and number_in(fabric, path) == 1
            assert_tidy(folder, kind)
        fabric.checkpoint(folder, numbered(3, 100), step=3, keep=1)
        assert steps_in(folder) == [3]

    with file_size_limit(2**20):
        fill(tmp_path / "limited", errno.EFBIG)
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if shutil.which("mount") and not subprocess.run(mount, capture_output=True).returncode:  # it needs root
        request.addfinalizer(lambda: subprocess.run(["umount", "--lazy", disk], check=True))
        fill(disk, errno.ENOSPC)


@on_ranks(["ddp2", "ddp3-gloo", "fsdp3"])
@pytest.mark.parametrize("blocking", [True, False])
def test_a_write_that_fails_on_one_rank_fails_on_all(fabric, blocking, tmp_path):
    state = train(fabric, new_state(fabric), 1)
    fabric.save(tmp_path / "a", state)
    before = tree_of(tmp_path)
    train(fabric, state, 2)
    writer = fabric.world_size - 1 if fabric.strategy.sharded_checkpoints else 0
    limit = file_size_limit(2000) if fabric.global_rank == writer else contextlib.nullcontext()
    with pytest.raises(CheckpointIOError, match="could not be saved") as caught, limit:
        fabric.save(tmp_path / "a", state, blocking=blocking)
        assert not blocking
        fabric.save(tmp_path / "b", state)
    fabric.barrier()
    assert caught.value.errno == errno.EFBIG and str(tmp_path / "a") in str(caught.value)
    assert tree_of(tmp_path) == before and fabric.load(tmp_path / "a")["step"] == 1
    fabric.save(tmp_path / "a", state, blocking=blocking)
    assert fabric.load(tmp_path / "a")["step"] == 2


@on_ranks(["zero2", "fsdp2"])
def test_a_state_that_fails_on_one_rank_fails_on_all(fabric, tmp_path):
    class Flaky:
        def state_dict(self):
            return {"value": 1 / (1 - fabric.global_rank)}

        def load_state_dict(self, state):
            pass

    state = train(fabric, new_state(fabric), 1)
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        fabric.save(tmp_path / "a", {"flaky": Flaky(), **state})
    with pytest.raises(CheckpointError, match="Can't (pickle|get) local object"):
        fabric.save(tmp_path / "a", {"function": lambda: None, **state})
    assert not tree_of(tmp_path)


@both_kinds
def test_a_failed_save_leaves_even_a_damaged_checkpoint_for_repair(kind, tmp_path):
    fabric = alone(kind)
    fabric.save(tmp_path / "a", numbered(1, 100))
    flip(file := tmp_path / "a" / "manifest.json" if kind == "folder" else tmp_path / "a")
    with pytest.raises(CheckpointIOError), file_size_limit(2**16):
        fabric.save(tmp_path / "a", numbered(2))
    flip(file)
    assert number_in(fabric, tmp_path / "a") == 1
    assert_tidy(tmp_path, kind)


def test_the_temporary_file_of_another_save_is_left_alone(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f".{name}.0123abcd.fabric-tmp").touch()
    alone().save(tmp_path / "a", {})
    assert tree_of(tmp_path) == [".b.0123abcd.fabric-tmp", "a"]


@both_kinds
@pytest.mark.parametrize("blocking", [True, False])
def test_keep_deletes_only_what_checkpoint_wrote(kind, blocking, tmp_path):
    fabric = alone(kind)
    fabric.save(tmp_path / "best.ckpt", {"n": 0})
    torch.save({"n": 0}, tmp_path / "checkpoint-00000001.ckpt")
    (tmp_path / "checkpoint-00000002.shards").mkdir()
    (tmp_path / "checkpoint-00000002.shards" / "notes.txt").touch()
    (tmp_path / "checkpoint-3").mkdir()
    others = tree_of(tmp_path)
    alone("file" if kind == "folder" else "folder").checkpoint(tmp_path, {"n": 8}, step=8)
    for step in (9, 10, 100):
        fabric.checkpoint(tmp_path, {"n": step}, step=step, keep=2, blocking=blocking)
    assert fabric.resume(tmp_path, state := {"n": 0}) == state["n"] == 100
    assert steps_in(tmp_path) == [1, 2, 10, 100] and set(others) < set(tree_of(tmp_path))


@on_ranks(["single", "fsdp2"])
def test_a_new_run_is_kept_out_of_a_longer_runs_folder(fabric, tmp_path):
    for step in (10, 20):
        fabric.checkpoint(tmp_path / "run", {"run": "old"}, step=step)
    with pytest.raises(CheckpointError, match="checkpoint-00000020.* of a longer run.*refused"):
        fabric.checkpoint(tmp_path / "run", {"run": "new"}, step=10, keep=1)
    assert [fabric.load(path)["run"] for path in sorted((tmp_path / "run").iterdir())] == ["old", "new", "old"]
    if fabric.world_size == 1:
        with pytest.raises(CheckpointError, match="of a longer run"):
            alone().checkpoint(tmp_path / "run", {}, step=1)
    assert fabric.resume(tmp_path / "run", {}) == 20


@both_kinds
@pytest.mark.filterwarnings("error")
def test_a_run_that_goes_back_is_the_one_that_resumes(kind, tmp_path):
    for step in (10, 20, 30):
        alone(kind).checkpoint(tmp_path, {"run": "old"}, step=step)
    fabric, state = alone(kind), {"run": None}
    fabric.load(min(tmp_path.iterdir()), state)
    for step in (15, 20, 25):
        fabric.checkpoint(tmp_path, {"run": "new"}, step=step, keep=2, blocking=False).result()
        assert (alone().resume(tmp_path, state), state["run"]) == (step, "new")
    assert steps_in(tmp_path) == [20, 25, 30]


def test_a_resumed_run_may_repeat_steps_in_a_second_folder(tmp_path):
    alone().checkpoint(tmp_path / "last", {}, step=10)
    alone().checkpoint(tmp_path / "best", {}, step=18)
    fabric = alone()
    fabric.resume(tmp_path / "last", {})
    fabric.checkpoint(tmp_path / "best", {}, step=12)
    assert alone().resume(tmp_path / "best", {}) == 12


@both_kinds
def test_saving_below_a_damaged_checkpoint_is_quiet_and_keeps_good_ones(kind, tmp_path):
    fabric = alone(kind)
    for step in (1, 3):
        fabric.checkpoint(tmp_path, {"t": torch.ones(1)}, step=step)
    flip(max(tmp_path.iterdir()))
    with pytest.warns(UserWarning, match="Passing over"):
        fabric.resume(tmp_path, {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in (2, 4):
            fabric.checkpoint(tmp_path, {}, step=step, keep=2)
    assert steps_in(tmp_path) == [2, 3, 4]


@both_kinds
def test_resume_passes_over_damage_and_nothing_else(kind, tmp_path):
    fabric, state = alone(kind), {"n": 0}
    assert fabric.resume(tmp_path / "new", state) is None and fabric.resume(tmp_path, state) is None
    for step in (0, 1, 2):
        fabric.checkpoint(tmp_path, {"n": step + 10, "t": torch.ones(1), f"only in {step}": 1}, step=step)
    paths = sorted(tmp_path.iterdir())
    with pytest.raises(CheckpointKeyError):
        fabric.resume(tmp_path, {"only in 1": 0})
    with pytest.raises(ConfigError, match="fabric.load"):
        fabric.resume(paths[0], state)
    for step in (2, 1):
        flip(paths[step])
        with pytest.warns(UserWarning, match="Passing over"):
            assert fabric.resume(tmp_path, state) == step - 1 == state["n"] - 10
    flip(paths[0])
    with pytest.warns(UserWarning), pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
        fabric.resume(tmp_path, state)


@pytest.mark.filterwarnings("ignore:Passing over")
def test_resume_after_a_first_save_that_was_killed_and_a_kill_in_the_clearing_up(tmp_path):
    def save_until(folder, name, moment):
        count, function = itertools.count(), getattr(os, name)
        setattr(os, name, lambda *args: os._exit(9) if next(count) == moment else function(*args))
        alone("folder").checkpoint(folder, {"n": 1}, step=1)

    for moment in range(8):
        for kill in (("replace", 0), ("remove", moment)):
            child = FORK.Process(target=save_until, args=(tmp_path / str(moment), *kill))
            child.start()
            child.join()
            committed = any((tmp_path / str(moment)).glob("*/manifest.json"))
            assert alone().resume(tmp_path / str(moment), {"n": 0}) == (1 if committed else None)
        alone("folder").checkpoint(tmp_path / str(moment), {"n": 2}, step=2, keep=1)
        assert_tidy(tmp_path / str(moment), "folder")


@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("steps", [(100,), (100, 200)])
@pytest.mark.parametrize("left_out", [("*.json",), ("*.json", ".*"), ("*.json", "*.pt")])
def test_a_run_that_was_copied_without_its_manifests(steps, left_out, tmp_path):
    for step in steps:
        alone("folder").checkpoint(tmp_path / "source", numbered(step, 2), step=step)
    run = shutil.copytree(tmp_path / "source", tmp_path / "run", ignore=shutil.ignore_patterns(*left_out))
    copied, fabric = set(tree_of(run)), alone("folder")
    with pytest.raises(DamagedCheckpointError, match="Copy the run again"):
        fabric.resume(run, {})
    with pytest.raises(CheckpointError, match="of a longer run"):
        fabric.checkpoint(run, {}, step=1, keep=1)
    with pytest.raises(CheckpointIOError), file_size_limit(2**16):
        fabric.checkpoint(run, numbered(2), step=steps[-1])
    fabric.checkpoint(run, {}, step=300)
    fabric.checkpoint(run, {}, step=400, keep=3)
    assert copied < set(tree_of(run))


@pytest.mark.filterwarnings("ignore:Passing over")
def test_resume_does_not_start_from_zero_where_a_run_has_been(tmp_path):
    for step in (1, 2):
        (tmp_path / "purged" / f"checkpoint-0000000{step}.shards").mkdir(parents=True)
    (tmp_path / "unmounted").symlink_to("nothing")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "checkpoint-00000001.ckpt").symlink_to("nothing")
    alone().checkpoint(tmp_path / "left", {}, step=1)
    (tmp_path / "left" / "checkpoint-00000001.ckpt.superseded").touch()
    alone().save(tmp_path / "other" / "last.ckpt", {})
    causes = {"purged": "lost all", "unmounted/run": "a link", "links": "a link", "left": "gone back", "other": "last"}
    for name, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause):
            alone().resume(tmp_path / name, {})


def spoil(model, value):
    with torch.no_grad():
        next(p for p in model.parameters() if p.requires_grad).fill_(value)


@on_ranks(["single", "ddp2", "fsdp3"])
@pytest.mark.filterwarnings("ignore:.*hold NaN or inf")
def test_weights_that_are_not_finite_displace_no_finite_checkpoint(fabric, tmp_path):
    def names():
        fabric.barrier()
        found = [path.stem.removeprefix("checkpoint-0000000") for path in sorted(tmp_path.iterdir())]
        fabric.barrier()
        return found

    state, quiet = new_state(fabric), contextlib.nullcontext()
    for step in (1, 2):
        fabric.checkpoint(tmp_path, train(fabric, state, step), step=step, keep=2)
    for step, value in zip((2, 3, 4), ("nan", "inf", "nan"), strict=True):
        spoil(state["model"], float(value))
        with pytest.warns(UserWarning, match="back to that of step 2") if fabric.is_global_zero else quiet:
            fabric.checkpoint(tmp_path, state, step=step, keep=2)
    assert names() == ["1", "2", "3.nonfinite", "4.nonfinite"]
    assert fabric.resume(tmp_path, state) == 2
    assert all(tensor.isfinite().all() for tensor in weights(state["model"]).values())
    fabric.checkpoint(tmp_path, state, step=3, keep=2)
    assert names() == ["2", "3", "4.nonfinite"]
    for step in (5, 6):
        fabric.checkpoint(tmp_path, state, step=step, keep=2)
    assert names() == ["5", "6"]


@pytest.mark.filterwarnings("error")
def test_a_model_that_always_holds_inf_is_pruned_and_resumed_quietly(tmp_path):
    fabric, model = alone(), torch.nn.Linear(2, 2)
    spoil(model, -torch.inf)
    for step in (1, 2, 3):
        fabric.checkpoint(tmp_path, {"model": model}, step=step, keep=2)
    assert len(tree_of(tmp_path)) == 2 and alone().resume(tmp_path, {"model": model}) == 3


@both_kinds
@pytest.mark.filterwarnings("ignore:Passing over")
def test_known_damage_does_not_count_as_a_kept_checkpoint(kind, tmp_path):
    for step in (1, 2):
        alone(kind).checkpoint(tmp_path, {"t": torch.ones(1)}, step=step)
    flip(max(tmp_path.iterdir()))
    (fabric := alone(kind)).resume(tmp_path, {})
    fabric.checkpoint(tmp_path, {}, step=3, keep=2)
    assert steps_in(tmp_path) == [1, 2, 3]
    fabric.checkpoint(tmp_path, {}, step=4, keep=2)
    assert steps_in(tmp_path) == [3, 4]


def test_starting_from_another_folder_gives_no_right_to_an_older_runs(tmp_path):
    alone().checkpoint(tmp_path / "old", {}, step=20)
    fabric = alone()
    fabric.save(tmp_path / "pretrained" / "a", state := new_state(fabric))
    fabric.load(tmp_path / "pretrained" / "a", state)
    assert fabric.resume(tmp_path / "new", state) is None
    with pytest.raises(CheckpointError, match="of a longer run"):
        fabric.checkpoint(tmp_path / "old", state, step=10)
    fabric.checkpoint(tmp_path / "pretrained", state, step=1000)
    assert fabric.resume(tmp_path / "pretrained", state) == 1000
    with pytest.raises(CheckpointError, match="of a longer run"):
        fabric.checkpoint(tmp_path / "old", state, step=10)


@both_kinds
def test_a_background_save_holds_the_state_as_it_was_at_the_call(kind, tmp_path, monkeypatch):
    fabric, gate, write = alone(kind), threading.Event(), checksums.Writer.write
    monkeypatch.setattr(checksums.Writer, "write", lambda *args: gate.wait(60) and write(*args))
    state = new_state(fabric) | {"history": []}
    for step in (1, 3):
        gate.clear()
        expected, state["history"][:] = contents(train(fabric, state, step)), [step]
        future = fabric.save(tmp_path / "a", state, blocking=False)
        train(fabric, state, step + 1)["history"].append("later")
        assert not future.done()
        gate.set()
        loaded = new_state(fabric)
        assert fabric.load(tmp_path / "a", loaded) == {"history": [step]}
        assert future.done() and future.result() is None
        assert_same(contents(loaded), expected)


@pytest.mark.slow
@on_ranks(["ddp3", "zero2", "fsdp3", "fsdp2-full"])
def test_background_saves_beside_training(fabric, tmp_path):
    state = new_state(fabric)
    for step in range(1, 5):
        fabric.checkpoint(tmp_path / "behind", train(fabric, state, step), step=step, blocking=False)
    state = new_state(fabric)
    for step in range(1, 5):
        fabric.checkpoint(tmp_path / "plain", train(fabric, state, step), step=step)
    for path in sorted((tmp_path / "plain").iterdir()):
        behind, plain = fabric.load(tmp_path / "behind" / path.name), fabric.load(path)
        assert_same(*((one["model"], one["optimizer"]["state"], one["step"]) for one in (behind, plain)))


def _fail_last(fabric, path):
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    fabric.save(path, numbered(1), blocking=False)


@pytest.mark.parametrize("name", ["ddp2", "fsdp2"])
def test_the_last_background_save_is_waited_for_and_its_failure_ends_the_job(name, tmp_path):
    JOBS[name].run(lambda fabric: fabric.save(tmp_path / "a", numbered(1, 2**20), blocking=False) and None)
    assert number_in(alone(), tmp_path / "a") == 1
    with pytest.raises(CheckpointIOError, match="could not be saved"):
        JOBS[name].run(_fail_last, tmp_path / "a")


def test_a_background_failure_at_exit_gives_a_non_zero_status(tmp_path):
    script = """if True:
        import resource, torch, fabric
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        fabric.Fabric(accelerator="cpu").save("a.ckpt", {"t": torch.ones(2**20)}, blocking=False)
        list(torch.utils.data.DataLoader(range(2), num_workers=1, timeout=60))  # a fork must not wait for the save
        print("the script has ended")
    """
    result = python("-B", "-c", script, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "the script has ended\n")
    assert "a.ckpt could not be saved" in result.stderr.splitlines()[-1]


@on_ranks(["single", "cuda"])
def test_background_saves_use_their_buffers_again(fabric, tmp_path):
    def buffers():
        return [buffer for kind in fabric._checkpointer._background._buffers.values() for buffer in kind]

    state = {"a": torch.ones(1000, device=fabric.device), "b": torch.zeros(1000, device=fabric.device)}
    with torch.inference_mode():
        fabric.save(tmp_path / "a", state, blocking=False)
    first = buffers()
    state["a"] += 1
    fabric.save(tmp_path / "a", state, blocking=False)
    state["a"] += 1
    assert len(first) == 2 and set(map(id, buffers())) == set(map(id, first))
    assert fabric.device.type == "cpu" or all(buffer.is_pinned() for buffer in first)
    assert_same(fabric.load(tmp_path / "a"), {"a": torch.full((1000,), 2.0), "b": torch.zeros(1000)})
