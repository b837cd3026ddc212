"""Bad files are refused with nothing changed, and ordinary ones load."""

import json
import os
import pickle
import random
import stat
import zlib

import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError, CheckpointKeyError, DamagedCheckpointError, IncompleteCheckpointError
from tests_fabric.helpers.checkpoints import (
    FIXTURES,
    Trap,
    alone,
    both_kinds,
    contents,
    flip,
    new_state,
    plain_state,
    refused,
    train,
    tree_of,
)
from tests_fabric.helpers.harness import assert_same, tiny_lm, weights

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def saved(kind, path):
    fabric = alone(kind)
    fabric.save(path, train(fabric, new_state(fabric), 2))
    return fabric


def as_torch_would(state):
    return {"model": state["model"].state_dict(), "optimizer": state["optimizer"].state_dict(), "step": state["step"]}


def resign(folder, **changes):
    """Make a manifest match its files again, by the recipe of docs/contributing/checkpoint-format.md."""
    manifest = json.loads((folder / "manifest.json").read_bytes()) | changes
    del manifest["crc32"]
    for name, sums in manifest["files"].items():
        data = (folder / name).read_bytes()
        sums.update(size=len(data), crc32=zlib.crc32(data))
    (folder / "manifest.json").write_text(json.dumps(manifest | {"crc32": zlib.crc32(json.dumps(manifest).encode())}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data + b"\n", "checksum"),
        (lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:], "checksum"),
        (lambda data: b"", "empty"),
        (lambda data: "épocas: 3\n".encode(), "text file"),
        (lambda data: LFS, "git lfs pull"),
        (lambda data: bytes(len(data)), "another format"),
    ],
)
def test_bad_files(spoil, cause, tmp_path):
    fabric = saved("file", path := tmp_path / "a.ckpt")
    path.write_bytes(spoil(path.read_bytes()))
    refused(fabric, path, DamagedCheckpointError, cause)


@pytest.mark.parametrize("pattern", ["*.distcp", "values*", ".metadata", "manifest.json"])
@pytest.mark.parametrize("content", [None, b"", LFS])
def test_bad_folders(pattern, content, tmp_path):
    fabric = saved("folder", path := tmp_path / "a")
    (file,) = path.glob(pattern)
    file.unlink() if content is None else file.write_bytes(content)
    refused(fabric, path, DamagedCheckpointError, "missing|no manifest" if content is None else "truncated|checksum")


@both_kinds
def test_a_flip_of_any_byte_is_caught(kind, tmp_path):
    fabric, masks, state = alone(kind), random.Random(0), {"t": torch.zeros(2)}
    fabric.save(tmp_path / "a", {"t": torch.ones(2)})
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        for at in range(file.stat().st_size):
            flip(file, at, mask := masks.choice([1, 2, 4, 8, 16, 32, 64, 128, 255]))
            with pytest.raises(DamagedCheckpointError):
                fabric.load(tmp_path / "a", state)
            flip(file, at, mask)
    assert not state["t"].any()
    fabric.load(tmp_path / "a", state)
    assert state["t"].all()


def test_a_cut_at_any_length_is_caught(tmp_path):
    fabric = alone()
    fabric.save(path := tmp_path / "a", {"t": torch.ones(2)})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DamagedCheckpointError):
            fabric.load(path)


def test_a_flipped_tensor_in_a_plain_torch_file_is_caught_unless_verify_is_off(tmp_path):
    torch.save({"t": torch.zeros(10_000, dtype=torch.uint8)}, path := tmp_path / "a")
    flip(path)
    refused(alone(), path, DamagedCheckpointError, "checksum of its entry")
    assert alone().load(path, verify=False)["t"].sum() == 255


def test_paths_that_are_no_checkpoint(tmp_path):
    refused(alone(), tmp_path / "nothing", FileNotFoundError, "no checkpoint at")
    refused(alone(), tmp_path, IncompleteCheckpointError, "is a folder")
    (tmp_path / "model.safetensors").touch()
    refused(alone(), tmp_path, IncompleteCheckpointError, "Trainer or Accelerate.*load_raw")
    torch.save(torch.ones(1), tmp_path / "tensor")
    refused(alone(), tmp_path / "tensor", CheckpointError, "holds a Tensor")
    torch.save(as_torch_would(plain_state()), tmp_path / "old", _use_new_zipfile_serialization=False)
    os.truncate(tmp_path / "old", (tmp_path / "old").stat().st_size - 10)
    refused(alone(), tmp_path / "old", DamagedCheckpointError, "torch cannot read it")


@both_kinds
@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda s: s.pop("step"), CheckpointKeyError, r"lacks state\['step'\]"),
        (lambda s: s["model"].pop("frozen.bias"), CheckpointKeyError, r"missing keys \['frozen.bias'\]"),
        (lambda s: s["model"].update(extra=torch.ones(1)), CheckpointKeyError, r"unexpected keys \['extra'\]"),
        (lambda s: s["model"].update({"frozen.bias": torch.ones(3)}), CheckpointError, r"bias.*\[3\] there, but \[8\]"),
        (lambda s: s["model"].update({"frozen.bias": 1}), CheckpointError, "int there"),
        (lambda s: s["optimizer"]["state"][0].update(exp_avg=torch.ones(3)), CheckpointError, r"exp_avg.*\[3\]"),
        (lambda s: s["optimizer"]["param_groups"][0]["params"].pop(), CheckpointError, "groups of"),
        (lambda s: s["optimizer"]["param_groups"][0].pop("betas"), CheckpointError, "another optimizer"),
        (lambda s: s.update(optimizer=3), CheckpointError, r"state\['optimizer'\]"),
    ],
)
def test_checkpoints_that_do_not_fit(kind, change, error, cause, tmp_path):
    change(state := as_torch_would(train(None, plain_state(), 2)))
    alone(kind).save(tmp_path / "a", state)
    refused(alone(), tmp_path / "a", error, cause)


def test_a_newer_format_version(tmp_path):
    fabric = saved("file", tmp_path / "a")
    newer = torch.load(tmp_path / "a")
    newer["__fabric__"]["version"] = 2
    torch.save(newer, tmp_path / "a")
    refused(fabric, tmp_path / "a", CheckpointError, "format version 2.*Upgrade")
    saved("folder", tmp_path / "b")
    resign(tmp_path / "b", version=2)
    refused(fabric, tmp_path / "b", CheckpointError, "format version 2.*Upgrade")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("target", [".metadata", "values", "last block"])
def test_a_foreign_pickle_in_a_folder_is_refused(target, verify, tmp_path):
    fabric = saved("folder", path := tmp_path / "a")
    trap = Trap(tmp_path / "sprung")
    if target == ".metadata":
        (path / ".metadata").write_bytes(pickle.dumps(trap))
    elif target == "values":
        torch.save(trap, next(path.glob("values*")))
    else:  # the optimizer's, so that a load which went bit by bit would have changed the model by then
        metadata = pickle.loads((path / ".metadata").read_bytes())
        block = list(metadata.storage_data.values())[-1]
        with open(path / block.relative_path, "ab") as file:
            block.offset = file.tell()
            torch.save(trap, file)
            block.length = file.tell() - block.offset
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    resign(path)
    refused(fabric, path, CheckpointError, "foreign pickle|can run any code|no plain tensor", verify=verify)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("form", ["zip", "old", "no crc"])
def test_files_of_plain_torch_load(form, tmp_path):
    expected, fabric = train(None, plain_state(), 2), alone()
    torch.serialization.set_crc32_options(form != "no crc")
    try:
        torch.save(as_torch_would(expected), tmp_path / "a", _use_new_zipfile_serialization=form != "old")
        fabric.save(tmp_path / "ours", expected)
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("a", "ours"):
        fabric.load(tmp_path / name, state := new_state(fabric, seed=1))
        assert_same(contents(state), contents(expected))
    flip(tmp_path / "ours")
    refused(fabric, tmp_path / "ours", DamagedCheckpointError, "checksum")


def test_a_file_of_lightning_fabric_loads():
    """Lightning Fabric 2.6 saved it, after one step of SGD on the sum of the outputs for an input of ones."""
    fabric, model = alone(), nn.Linear(2, 2)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    assert fabric.load(FIXTURES / "lightning-fabric.ckpt", state) == {"note": "hello"}
    assert (state["step"], optimizer.param_groups[0]["lr"]) == (1, 0.25)
    assert_same(weights(model), {"weight": torch.full((2, 2), 0.75), "bias": torch.full((2,), 0.75)})
    assert_same(optimizer.state[model.bias]["momentum_buffer"], torch.ones(2))


def test_safetensors_load_with_ties_left_out(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(tiny_lm(1), path := tmp_path / "model.safetensors")
    alone().load_raw(path, model := tiny_lm(2))
    left = alone().load(path)
    path.write_bytes(path.read_bytes()[:-40])
    assert_same(weights(model), weights(tiny_lm(1)))
    assert_same(left, {name: weights(model)[name] for name in left})
    refused(alone(), path, DamagedCheckpointError, "truncated")


@both_kinds
@pytest.mark.parametrize("name", ["my runs/a b.ckpt", "été/模型", "~/a", "a[1]*/b?", "12:30/%20#", "file://{}/a"])
def test_odd_paths(kind, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fabric, path = alone(kind), name.format(tmp_path)
    for step in (1, 2):
        fabric.save(path, {"t": torch.tensor(step)})
        fabric.checkpoint(path + "s", {"n": step}, step=step, keep=1)
    assert fabric.load(path) == {"t": 2} and fabric.resume(path + "s", {"n": 0}) == 2
    assert (tmp_path / name.replace("~", "home").removeprefix("file://{}/")).exists()


@both_kinds
def test_new_files_get_ordinary_permissions(kind, tmp_path):
    before = os.umask(0o027)
    try:
        alone(kind).save(tmp_path / "runs" / "a", {"t": torch.ones(1)})
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


def test_a_replaced_file_keeps_its_permissions_and_a_link_is_followed(tmp_path):
    alone().save(tmp_path / "a", {"n": 1})
    (tmp_path / "a").chmod(0o600)
    (tmp_path / "last").symlink_to("a")
    alone().save(tmp_path / "last", {"n": 2})
    assert (tmp_path / "last").is_symlink() and torch.load(tmp_path / "a") == {"n": 2}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_folder_keeps_the_permissions_of_its_files(mode, tmp_path):
    alone("folder").save(tmp_path, {"t": torch.ones(1)})
    for file in tmp_path.iterdir():
        file.chmod(mode)
    alone("folder").save(tmp_path, {"t": torch.zeros(1)})
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {mode}


def test_a_save_destroys_nothing_that_is_not_a_checkpoint(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text("{}")
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    before = tree_of(tmp_path)
    for kind, name in [
        ("file", "site"),
        ("file", "pipe"),
        ("file", "notes/a"),
        ("folder", "notes"),
        ("folder", "site"),
    ]:
        with pytest.raises(CheckpointError, match=name):
            alone(kind).save(tmp_path / name, {"n": 1})
    assert tree_of(tmp_path) == before
    for _ in range(2):
        alone("folder").save(tmp_path, {"n": 1})
    assert set(before) < set(tree_of(tmp_path))
