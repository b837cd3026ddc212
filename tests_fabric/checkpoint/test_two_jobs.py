"""Two jobs that save to one place, as when a requeued job overlaps its predecessor: something whole always remains."""

import errno
import fcntl
import itertools
import os
import secrets

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from fabric._checkpoint.format import single_file_writer
from fabric._checkpoint.load import reading
from fabric._checkpoint.sharded import manifest
from fabric.errors import CheckpointError
from tests_fabric.helpers.checkpoints import alone, both_kinds, tree_of

pytestmark = pytest.mark.filterwarnings("ignore:Passing over")


def state_of(number):
    return {"n": number, "t": torch.full((number + 1,), number)}


def assert_whole(folder, numbers):
    assert alone().resume(folder, state := {"n": None, "t": None}) is not None
    assert state["n"] in numbers and state["t"].tolist() == state_of(state["n"])["t"].tolist()


def refusing(number):
    def refuse(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return refuse


@both_kinds
@pytest.mark.parametrize("step", [1, 2], ids=["overwriting", "pruning"])
@pytest.mark.parametrize("store", ["disk", "no locks", "no rename", "bucket"])
def test_another_job_saves_before_each_change(kind, step, store, tmp_path, monkeypatch):
    first, second = alone(kind), alone(kind)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if store in ("no locks", "no rename"):
        monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    if store == "no rename":
        monkeypatch.setattr(os, "replace", refusing(errno.ENOSYS))
    root = f"memory://{secrets.token_hex(4)}" if store == "bucket" else tmp_path
    calls = [(os, name) for name in ("fsync", "replace", "remove", "rmdir")]
    if store == "bucket":
        calls = [(MemoryFileSystem, name) for name in ("_open", "rm_file", "_rm", "rmdir")]

    def interleave(folder, moment):
        count, saved = itertools.count(), []

        def save(fabric, number):
            try:
                fabric.checkpoint(folder, state_of(number), step=step, keep=1)
                saved.append(number)
            except CheckpointError:
                assert store != "disk" or number == 2

        def after_the_other_job(function):
            def call(*args, **kwargs):
                if next(count) == moment:
                    save(second, 3)
                return function(*args, **kwargs)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for owner, name in calls:
                patch.setattr(owner, name, after_the_other_job(getattr(owner, name)))
            save(first, 2)
        return saved, next(count) > moment

    both_saved = 0
    for moment in itertools.count():
        first.checkpoint(folder := f"{root}/{moment}", state_of(1), step=1)
        saved, has_met = interleave(folder, moment)
        if store == "no rename" and step == 1:
            assert not saved
            assert_whole(folder, (1,))
            if not has_met:
                return
            continue
        assert saved
        assert_whole(folder, (2, 3))
        both_saved += len(saved) == 2
        if store == "bucket":
            fsspec.filesystem("memory").rm(root, recursive=True)
        else:
            first.checkpoint(folder, state_of(4), step=4, keep=1)
            assert store == "no rename" or len(tree_of(tmp_path / str(moment))) == {"file": 1, "folder": 5}[kind]
        if not has_met:
            break
    assert both_saved or store == "no rename"


def test_a_save_that_is_alive_is_not_taken_for_a_killed_one(tmp_path, monkeypatch):
    dumps = manifest.dumps

    def slow(*args):
        monkeypatch.undo()
        alone("folder").save(tmp_path / "a", state_of(3))
        return dumps(*args)

    monkeypatch.setattr(manifest, "dumps", slow)
    alone("folder").save(tmp_path / "a", state_of(2))
    assert alone().load(tmp_path / "a")["n"] == 2
    assert len(tree_of(tmp_path)) == 5 and (tmp_path / "a" / ".metadata").exists()


def test_a_file_and_a_folder_of_one_step_do_not_delete_each_other(tmp_path, monkeypatch):
    write = single_file_writer.write

    def then_the_other_job(*args):
        monkeypatch.undo()
        alone("folder").checkpoint(tmp_path, state_of(3), step=1)
        write(*args)

    monkeypatch.setattr(single_file_writer, "write", then_the_other_job)
    alone("file").checkpoint(tmp_path, state_of(2), step=1)
    assert len(list(tmp_path.iterdir())) == 2
    assert_whole(tmp_path, (2, 3))


@both_kinds
@pytest.mark.parametrize("step", [1, 2], ids=["overwriting", "pruning"])
def test_resume_begins_again_if_the_other_job_saves_meanwhile(kind, step, tmp_path, monkeypatch):
    alone(kind).checkpoint(tmp_path, state_of(1), step=1)
    read = reading.read

    def late(*args):
        monkeypatch.undo()
        alone(kind).checkpoint(tmp_path, state_of(2), step=step, keep=1)
        return read(*args)

    monkeypatch.setattr(reading, "read", late)
    assert alone().resume(tmp_path, state := state_of(0)) == step and state["n"] == 2
