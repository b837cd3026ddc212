"""Files that would take endless time or memory are refused quickly, and `resume` passes over them as damage."""

import json
import multiprocessing
import os
import pickle
import resource
import signal
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

from fabric.errors import DamagedCheckpointError, FabricError
from tests_fabric.helpers.checkpoints import alone, both_kinds, tree_of
from tests_fabric.helpers.processes import PATIENCE

pytestmark = [
    pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads the size of the process from /proc"),
    pytest.mark.filterwarnings("ignore:Passing over", "ignore:torch.distributed is"),
]


def capped(work):
    """Run `work` in a process that may take 256 MiB more than this one, and 20 seconds of CPU time."""

    def in_child():
        with open("/proc/self/statm") as file:
            memory = int(file.read().split()[0]) * resource.getpagesize() + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(PATIENCE))
        work()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def assert_passed_over(kind, folder, spoil, cause):
    def work():
        fabric = alone(kind)
        for verify in (True, False):
            with pytest.raises(DamagedCheckpointError, match=cause):
                fabric.load(newest, verify=verify)
            assert fabric.resume(folder, {"t": None}, verify=verify) == 1
        fabric.checkpoint(folder, {"t": 3}, step=2)
        assert fabric.resume(folder, {"t": None}) == 2

    for step in (1, 2):
        alone(kind).checkpoint(folder, {"t": torch.ones(1)}, step=step)
    spoil(newest := max(folder.iterdir()))
    capped(work)


def to_pipe(file):
    file.unlink()
    os.mkfifo(file)


def to_link(target):
    return lambda file: (file.unlink(), file.symlink_to(target or file.name))


def rewrite_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    del manifest["crc32"]
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(manifest).encode())}))


@pytest.mark.parametrize("name", ["", "manifest.json", ".metadata", "values*", "*.distcp"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (to_pipe, "not a regular file"),
        (to_link(None), "not a regular file"),
        (lambda file: os.truncate(file, 2**36), "limit|too long|zip directory|cannot read"),
    ],
    ids=["pipe", "cycle of links", "oversize"],
)
def test_a_file_that_never_ends(name, spoil, cause, tmp_path):
    kind = "folder" if name else "file"
    assert_passed_over(kind, tmp_path, lambda path: spoil(next(path.glob(name)) if name else path), cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest["files"].update({"../other": {"size": 0, "crc32": 0}}), "which no save writes"),
        (lambda manifest: manifest.update(save="../../other"), "fields"),
        (lambda manifest: manifest.update(files=[1]), "fields"),
    ],
)
def test_a_manifest_that_no_save_has_written(change, cause, tmp_path):
    assert_passed_over("folder", tmp_path, lambda path: rewrite_manifest(path, change), cause)


def test_a_manifest_that_is_nested_deeply(tmp_path):
    assert_passed_over("folder", tmp_path, lambda path: (path / "manifest.json").write_text("[" * 10**6), "checksum")


def test_an_index_that_is_too_large(tmp_path):
    def spoil(path):
        os.truncate(path / ".metadata", 2**32)
        rewrite_manifest(path, lambda manifest: manifest["files"][".metadata"].update(size=2**32))

    assert_passed_over("folder", tmp_path, spoil, "the limit for such a file is 2,147,483,648")


def point_outside(folder):
    records = pickle.loads((folder / ".metadata").read_bytes())
    for info in records.storage_data.values():
        info.relative_path = f"../{min(folder.parent.iterdir()).name}/{info.relative_path}"
    (folder / ".metadata").write_bytes(data := pickle.dumps(records))
    return {"size": len(data), "crc32": zlib.crc32(data)}


def test_an_index_that_points_outside_its_folder(tmp_path):
    def spoil(path):
        rewrite_manifest(path, lambda manifest: manifest["files"].update({".metadata": point_outside(path)}))

    assert_passed_over("folder", tmp_path / "run", spoil, "which the manifest lacks")
    dcp.save({"t": torch.ones(1)}, checkpoint_id=(foreign := tmp_path / "torch" / "a"))
    point_outside(foreign)
    with pytest.raises(DamagedCheckpointError, match="outside the folder"):
        alone().load(foreign)


@pytest.mark.parametrize(("path", "cause"), [(("t",) * 5000, "nested"), (("t", 10**12), "a list of more than")])
def test_an_entry_of_torchs_folder_that_lies_too_far(path, cause, tmp_path):
    def work():
        with pytest.raises(DamagedCheckpointError, match=cause):
            alone().load(tmp_path)

    dcp.save({"t": torch.ones(1)}, checkpoint_id=tmp_path)
    records = pickle.loads((tmp_path / ".metadata").read_bytes())
    records.planner_data["t"] = path
    (tmp_path / ".metadata").write_bytes(pickle.dumps(records))
    capped(work)


def nested(levels, width=1):
    value = []
    for _ in range(levels - 1):
        value = [value] * width
    return value


def cycle():
    value = []
    value.append({"again": value})
    return value


@pytest.mark.parametrize(
    ("make", "cause"), [(cycle, "cycle"), (lambda: nested(200), "100 deep"), (lambda: nested(60, 2), "repeats")]
)
def test_a_tree_that_has_no_end(make, cause, tmp_path):
    assert_passed_over("file", tmp_path, lambda path: torch.save({"t": make()}, path), cause)


@both_kinds
def test_a_save_writes_only_what_a_load_accepts(kind, tmp_path):
    shared = [1, 2]
    alone(kind).save(tmp_path / "a", state := {"deep": nested(99), "shared": [shared] * 1000})
    before = tree_of(tmp_path)
    for value, cause in ((nested(100), "100 deep"), (cycle(), "cycle")):
        with pytest.raises(FabricError, match=cause):
            alone(kind).save(tmp_path / "a", {"value": value})
    assert tree_of(tmp_path) == before and alone().load(tmp_path / "a") == state
