"""Storage that is no ordinary disk: no rename, paths that look like patterns, and forks."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import re
import secrets
import sys
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from fabric._checkpoint.format import single_file_writer
from fabric._checkpoint.sharded import commit_protocol
from fabric._storage import local_files
from fabric._storage.paths import StoragePath
from fabric.errors import CheckpointError
from fabric.loggers import CSVLogger, JSONLogger
from tests_fabric.helpers.checkpoints import alone, both_kinds, flip, tree_of
from tests_fabric.helpers.processes import PATIENCE

FORK = multiprocessing.get_context("fork")


class Store(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix(f"{cls.protocol}://"))


class WriteOnce(Store):
    """As on Azure, there is no rename, and a copy may not have arrived when it returns."""

    protocol = "once"

    def cp_file(self, path1, path2, **kwargs):
        self.pipe_file(path2, b"")


class Patterns(Store):
    """As gcsfs has, an `mv` of its own that takes patterns."""

    protocol = "patterns"

    def mv(self, path1, path2, **kwargs):
        (source,) = self.expand_path(path1)
        self.cp_file(source, path2)
        self.rm_file(source)


class Unlisted(Store):
    """As S3 does for a client that may read objects but not list them, it refuses to say that a key is missing."""

    protocol = "unlisted"

    def info(self, path, **kwargs):
        if path not in self.store:
            raise PermissionError("Forbidden")
        return super().info(path, **kwargs)


class OneProcess(fsspec.implementations.local.LocalFileSystem):
    """As with s3fs, an instance fails in any other process than the one that made it."""

    protocol = "oneprocess"
    _strip_protocol = staticmethod(lambda path: path.removeprefix("oneprocess://"))

    def __init__(self):
        super().__init__()
        self.process = os.getpid()

    def makedirs(self, *args, **kwargs):
        assert self.process == os.getpid()
        super().makedirs(*args, **kwargs)


for store in (WriteOnce, Patterns, Unlisted, OneProcess):
    fsspec.register_implementation(store.protocol, store, clobber=True)


class Azure(WriteOnce):
    """As with adlfs, `makedirs` would create the container, and no range is counted from the end."""

    protocol = "az"

    def makedirs(self, path, exist_ok=False):
        raise PermissionError("This request is not authorized to create a container")

    def cat_file(self, path, start=None, end=None, **kwargs):
        assert (start or 0) >= 0
        return super().cat_file(path, start, end, **kwargs)


def test_saves_and_logs_ask_azure_only_for_what_it_has(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "az", Azure)
    folder = f"az://{secrets.token_hex(4)}"
    alone().checkpoint(f"{folder}/run", state_of(1), step=1)
    assert number_in(f"{folder}/run") == 1
    logger = JSONLogger(f"{folder}/logs", flush_logs_every_n_steps=1)
    for step in range(3):
        logger.log_metrics({"loss": 1.0}, step)
    (file,) = Azure().find(logger.log_dir)
    assert [json.loads(line)["step"] for line in Azure().cat_file(file).splitlines()] == [0, 1, 2]


def state_of(number):
    return {"n": number, "t": torch.full((100,), number)}


def number_in(folder):
    state = state_of(0)
    assert alone().resume(folder, state) is not None and (state["t"] == state["n"]).all()
    return state["n"]


@both_kinds
@pytest.mark.parametrize("protocol", ["once", "patterns", "memory"])
def test_a_save_is_complete_when_it_returns(kind, protocol):
    folder = f"{protocol}://{secrets.token_hex(4)}/layers=[2,4]*"
    for step in (1, 2):
        alone(kind).checkpoint(folder, state_of(step), step=step, keep=1)
        assert number_in(folder) == step
    assert len(fsspec.filesystem(protocol).find(folder)) == {"file": 1, "folder": 4}[kind]


@both_kinds
@pytest.mark.parametrize("store", ["url", "mount"])
def test_write_once_storage_keeps_the_old_checkpoint_and_the_new(kind, store, tmp_path, mounted_bucket):
    path = f"once://{secrets.token_hex(4)}/last" if store == "url" else tmp_path / "last"
    alone(kind).save(path, state_of(1))
    with pytest.raises(CheckpointError, match="cannot replace it in one step") as caught:
        alone(kind).save(path, state_of(2))
    instead = re.search(r"This state is in (\S+),", str(caught.value))[1]
    assert (alone().load(path)["n"], alone().load(instead)["n"]) == (1, 2)


@both_kinds
@pytest.mark.filterwarnings("ignore:Passing over")
def test_a_damaged_step_can_be_saved_again_on_write_once_storage(kind, tmp_path, monkeypatch):
    for step in (1, 2):
        alone(kind).checkpoint(tmp_path, state_of(step), step=step)
    flip(max(tmp_path.iterdir()))
    monkeypatch.setattr(local_files, "try_rename", lambda *_: False)
    fabric = alone(kind)
    assert fabric.resume(tmp_path, {}) == 1
    fabric.checkpoint(tmp_path, state_of(3), step=2)
    assert number_in(tmp_path) == 3


@pytest.fixture
def mounted_bucket(monkeypatch):
    """No rename, chmod, appending or overwriting, as in Mountpoint for Amazon S3."""
    plain_open = open

    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def write_once(path, mode="r", *args, **kwargs):
        if set(mode) & set("wa+") and os.path.exists(path):
            raise OSError(errno.EPERM, "Operation not permitted")
        return plain_open(path, mode, *args, **kwargs)

    for name in ("rename", "replace", "chmod"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr("builtins.open", write_once)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@both_kinds
@pytest.mark.filterwarnings("ignore:Passing over")
@pytest.mark.parametrize("before", [None, 1], ids=["first save", "pruning"])
def test_a_kill_before_each_change_to_a_mounted_bucket(kind, before, tmp_path, mounted_bucket, monkeypatch):
    monkeypatch.setattr(commit_protocol, "_COMMIT_SECONDS", -1)

    def save_until(moment):
        count = itertools.count()

        def fatal(function):
            return lambda *args, **kwargs: os._exit(9) if next(count) == moment else function(*args, **kwargs)

        for name in ("remove", "rmdir", "makedirs"):
            setattr(os, name, fatal(getattr(os, name)))
        fcntl.flock = fatal(fcntl.flock)  # which is called when a file is open and still empty
        alone(kind).checkpoint(folder, state_of(2), step=2, keep=1)

    found = []
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        if before:
            alone(kind).checkpoint(folder, state_of(before), step=before)
        child = FORK.Process(target=save_until, args=(moment,))
        child.start()
        child.join()
        found.append((fabric := alone(kind)).resume(folder, {}) or 0)
        for step in range(max(found[-1], 1) + 1, 4):
            fabric.checkpoint(folder, state_of(step), step=step, keep=1)
        assert number_in(folder) == 3 and len(tree_of(folder)) == {"file": 1, "folder": 5}[kind]
        if child.exitcode != 9:
            break
    assert child.exitcode == 0 and found == sorted(found) and set(found) == {before or 0, 2}


@both_kinds
@pytest.mark.parametrize("target", ["absent", "partial"])
def test_the_pointer_of_an_earlier_releases_killed_copy_is_followed(kind, target, tmp_path):
    alone(kind).checkpoint(tmp_path, state_of(1), step=1)
    (file,) = tmp_path.glob("*.ckpt" if kind == "file" else "*/manifest.json")
    source = file.rename(file.with_name(f".{file.name}.0123abcd.fabric-tmp"))
    if kind == "folder":
        source = source.rename(str(source).replace("0123abcd", json.loads(source.read_text())["save"]))
    file.with_name(f".{file.name}.fabric-copy").write_text(source.name)
    if target == "partial":
        file.write_bytes(source.read_bytes()[:10])
    with pytest.raises(CheckpointError, match="local object"):
        alone(kind).checkpoint(tmp_path, {"function": lambda: None}, step=1)
    assert number_in(tmp_path) == 1
    alone(kind).checkpoint(tmp_path, state_of(2), step=1)
    assert number_in(tmp_path) == 2 and len(tree_of(tmp_path)) == {"file": 1, "folder": 5}[kind]


def test_a_load_needs_no_other_name_than_its_own(tmp_path):
    name = f"{secrets.token_hex(4)}/last.ckpt"
    alone().save(f"memory://{name}", {"n": 1})
    assert alone().load(f"unlisted://{name}") == {"n": 1}
    torch.save({"n": 2}, longest := tmp_path / ("a" * 255))
    assert alone().load(longest) == {"n": 2}


def test_a_fork_does_not_wait_for_its_parents_background_save(tmp_path, monkeypatch):
    fabric, may_write, write = alone(), threading.Event(), single_file_writer.write
    with monkeypatch.context() as patch:
        patch.setattr(single_file_writer, "write", lambda *args: (may_write.wait(), write(*args)))
        future = fabric.save(tmp_path / "parent", {"n": 1}, blocking=False)

        def in_child():
            patch.undo()
            fabric.save(tmp_path / "child", {"n": 2})

        child = FORK.Process(target=in_child, daemon=True)
        child.start()
        child.join(PATIENCE)
        may_write.set()
        future.result()
    assert child.exitcode == 0 and tree_of(tmp_path) == ["child", "parent"]


def log_twice(logger):
    for row in ({"a": 1}, {"a": 2}, {"b": 3}):
        logger.log_metrics(row)
        logger.save()


def test_a_log_in_a_mounted_bucket_or_under_brackets(tmp_path, mounted_bucket):
    for root in (tmp_path, f"patterns://{secrets.token_hex(4)}/[1]"):
        log_twice(CSVLogger(root, name=None, version="v"))
        assert StoragePath.of(f"{root}/v/metrics.csv").read().split() == [b"a,step,b", b"1,0,", b"2,1,", b",2,3"]
        assert StoragePath.of(f"{root}/v").names() == ["metrics.csv"]


def test_a_logger_and_a_path_survive_a_fork(tmp_path):
    logger, place = (
        CSVLogger(f"oneprocess://{tmp_path}", name=None, version="v"),
        StoragePath.of(f"oneprocess://{tmp_path}/a"),
    )

    def in_child():
        log_twice(logger)
        place.fs.makedirs(place.path)

    child = FORK.Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0 and tree_of(tmp_path) == ["a", "v", "v/metrics.csv"]
