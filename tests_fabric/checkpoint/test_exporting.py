"""save_pretrained and full_state_dict for models of the user's own. The libraries' have a file of their own."""

import dataclasses
import errno
import json
import os
import shutil
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from torch import nn

from fabric._checkpoint.format import safetensors_writer
from fabric._huggingface import export
from fabric._parallel.unwrap import reduce_as_plain_module
from fabric.errors import (
    CheckpointError,
    CheckpointIOError,
    ConfigError,
    DamagedCheckpointError,
    MismatchError,
    OutOfStepError,
    UsageError,
)
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.checkpoints import alone, new_state, train, tree_of
from tests_fabric.helpers.costs import device_memory
from tests_fabric.helpers.harness import Job, assert_same, lm_loss, on_ranks, share, tiny_lm, token_batches, weights

safetensors = pytest.importorskip("safetensors.torch")
INDEX = "model.safetensors.index.json"


def exported(folder):
    """The tensors of an export, found through its index and read by the safetensors package."""
    index = json.loads((folder / INDEX).read_text())
    files = {file: safetensors.load((folder / file).read_bytes()) for file in set(index["weight_map"].values())}
    assert index["weight_map"] == {name: file for file, part in files.items() for name in part}
    tensors = {name: files[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


@on_ranks(["single", "ddp2", "zero2", "fsdp1", "fsdp3", "hybrid2x2", "tp2", "tp2x2-fsdp"])
def test_both_calls_give_the_unsharded_weights(fabric, tmp_path):
    state = train(fabric, new_state(fabric), 1)
    model, expected = state["model"], weights(state["model"])
    loss = lm_loss(model, *share(fabric, token_batches(1)[0]))  # which leaves FSDP's root gathered
    fabric.save_pretrained(tmp_path / "one", model)
    fabric.save_pretrained(tmp_path / "many", model, dtype=torch.bfloat16, max_shard_size="0.6KB")
    full = fabric.full_state_dict(model)
    fabric.backward(loss)
    train(fabric, state, 2)

    assert tree_of(tmp_path / "one") == ["model.safetensors", INDEX]
    assert_same(exported(tmp_path / "one"), expected)
    assert_same(exported(tmp_path / "many"), {name: value.bfloat16() for name, value in expected.items()})
    parts = [safetensors.load_file(file) for file in (tmp_path / "many").glob("model-0000?-of-00003.safetensors")]
    assert len(parts) == 3 and all(sum(tensor.nbytes for tensor in part.values()) <= 600 for part in parts)
    assert_same(full, expected if fabric.is_global_zero else {})  # a copy, which the later step has left alone
    assert all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in full.values())
    assert full.get("head.weight") is full.get("embed.weight")


@on_ranks(["tp2x2"])
def test_dtensors_of_any_placements(fabric, tmp_path):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, model, value = fabric.strategy.device_mesh, nn.Module(), torch.arange(15.0).view(3, 5)
    layouts = [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(1)], [Replicate(), Replicate()]]
    for number, placements in enumerate(layouts):
        model.register_buffer(f"b{number}", distribute_tensor(value.clone(), mesh, placements))
    model.register_buffer("b4", DTensor.from_local(value / 2, mesh, [Partial(), Replicate()]))
    model.register_buffer("b5", distribute_tensor(value.clone(), mesh["tensor_parallel"], [Shard(1)]))
    fabric.save_pretrained(tmp_path, model)
    full = fabric.full_state_dict(model)
    for buffer in model.buffers():
        buffer.to_local().zero_()
    assert_same(exported(tmp_path), {f"b{number}": value for number in range(6)})
    assert_same(full, exported(tmp_path) if fabric.is_global_zero else {})


def _offloaded(fabric, folder):
    model = fabric.setup(tiny_lm())
    fabric.save_pretrained(folder, model)
    assert_same(exported(folder), weights(tiny_lm()))
    assert_same(fabric.full_state_dict(model), weights(tiny_lm()) if fabric.is_global_zero else {})


def test_offloaded_shards(tmp_path):
    Job(partial(FSDPStrategy, cpu_offload=True), 2).run(_offloaded, tmp_path)


@on_ranks(["fsdp3"])
def test_a_rank_holds_one_gathered_tensor_at_a_time(fabric, tmp_path):
    model = fabric.setup(nn.Sequential(*[nn.Linear(96, 96, bias=False) for _ in range(8)]))
    gather, gathered = export.gather_tensor, []

    def watched(tensor, is_rank_zero):
        assert not any(earlier() is not None for earlier in gathered)
        full = gather(tensor, is_rank_zero)
        gathered.append(weakref.ref(full) if full is not tensor else lambda: None)
        return full

    with mock.patch.object(export, "gather_tensor", watched):
        fabric.save_pretrained(tmp_path, model)
    assert len(gathered) == 8
    if fabric.device.type != "cpu":
        with device_memory() as memory:
            fabric.save_pretrained(tmp_path, model)
        assert memory.growth <= 2 * 96 * 96 * 4


def test_every_dtype_and_shape_is_what_the_safetensors_package_reads(tmp_path):
    model = nn.Module()
    for number, dtype in enumerate(safetensors_writer.DTYPE_NAMES):
        model.register_buffer(f"b{number}", torch.arange(3).to(dtype))
    odd = {"scalar": torch.tensor(3), "empty": torch.ones(0, 2), "transposed": torch.arange(6.0).view(2, 3).t()}
    odd |= {"conjugate": torch.tensor([1 + 2j]).conj(), "slice": torch.arange(9.0)[4:7], "größe": torch.ones(1)}
    for name, value in odd.items():
        model.register_buffer(name, value)
    for dtype in (None, torch.float16):
        alone().save_pretrained(tmp_path, model, dtype=dtype)
        loaded = safetensors.load_file(tmp_path / "model.safetensors")
        for name, value in model.state_dict().items():
            converts = dtype and value.is_floating_point() and value.element_size() > 1
            assert (loaded[name].dtype, loaded[name].shape) == (dtype if converts else value.dtype, value.shape)
            assert loaded[name].tolist() == value.tolist()


def test_a_compiled_model_at_a_url_has_its_plain_keys(tmp_path):
    fabric, url = alone(), f"memory://{tmp_path.name}/export"
    for size in (600, 1000):
        fabric.save_pretrained(url, fabric.setup(torch.compile(tiny_lm(size), backend="eager")), max_shard_size=size)
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    assert_same(exported(tmp_path / "copy"), weights(tiny_lm(1000)))
    assert all("of-00005" in name for name in tree_of(tmp_path / "copy") if name != INDEX)


def test_the_configuration_of_a_users_model(tmp_path, caplog):
    model = nn.Linear(2, 2)
    model.config = dataclasses.make_dataclass("Config", ["width", "sizes"])(2, (3, 4))
    alone().save_pretrained(tmp_path / "a", model)
    assert json.loads((tmp_path / "a/config.json").read_text()) == {"width": 2, "sizes": [3, 4]}
    model.config = {"activation": torch.tanh}
    alone().save_pretrained(tmp_path / "b", model)
    assert "no config.json" in caplog.text


# Replacing an export


def test_old_weights_go_and_other_files_stay(tmp_path):
    others = ["README.md", "model.fp16.safetensors", "tokenizer.json", "vae", "vae/model.safetensors"]
    (tmp_path / "vae").mkdir()
    for name in [*others[:3], others[4], "weights.0.safetensors", ".model.safetensors.0123abcd.fabric-tmp"]:
        (tmp_path / name).write_text(name)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "weights.0.safetensors", "b": others[4]}}))
    for seed, (size, files) in enumerate([("1GiB", 1), (1000, 5), (2000, 2), ("5GB", 1)]):
        alone().save_pretrained(tmp_path, tiny_lm(seed), max_shard_size=size)
        assert_same(exported(tmp_path), weights(tiny_lm(seed)))
        assert len(tree_of(tmp_path)) == len(others) + files + 1
    assert all((tmp_path / name).read_text() == name for name in others if name != "vae")


def _versioned(seed):
    model = tiny_lm(seed)
    model.config = {"seed": seed}
    return model


@pytest.mark.parametrize("same_configuration", [True, False])
@pytest.mark.parametrize(("old_size", "new_size"), [(1000, 1000), ("1GB", 1000), (1000, "1GB"), ("1GB", "1GB")])
def test_a_kill_leaves_the_old_export_or_the_new_one(old_size, new_size, same_configuration, tmp_path):
    """Copies the folder as a kill before each deletion and each rename would leave it."""
    fabric, folder, kills = alone(), tmp_path / "export", []
    fabric.save_pretrained(folder, _versioned(1), max_shard_size=old_size)
    new = _versioned(2)
    new.config = {"seed": 1 if same_configuration else 2}

    def after_a_copy(function):
        return lambda *args: (kills.append(shutil.copytree(folder, tmp_path / str(len(kills)))), function(*args))

    with mock.patch.multiple(os, replace=after_a_copy(os.replace), remove=after_a_copy(os.remove)):
        fabric.save_pretrained(folder, new, max_shard_size=new_size)
    seeds, without_entry = [], 0
    for killed in (*kills, folder):
        without_entry += not {INDEX, "model.safetensors"} & set(tree_of(killed))
        again = shutil.copytree(killed, tmp_path / f"{killed.name}-again")
        fabric.save_pretrained(again, _versioned(3))
        assert tree_of(again) == ["config.json", "model.safetensors", INDEX]
        fabric.load_raw(killed, model := tiny_lm(4))
        seeds.append(2 if torch.equal(model.embed.weight, new.embed.weight) else 1)
        assert_same(weights(model), weights(tiny_lm(seeds[-1])))
        assert json.loads((killed / "config.json").read_text()) == (new.config if seeds[-1] == 2 else {"seed": 1})
    assert seeds == sorted(seeds) and set(seeds) == {1, 2}
    assert bool(without_entry) == (not same_configuration or old_size == new_size == 1000)


def test_new_files_get_the_modes_of_the_old_ones(tmp_path):
    alone().save_pretrained(tmp_path, _versioned(1))
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    alone().save_pretrained(tmp_path, _versioned(2), max_shard_size=1000)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_changed_byte_is_found_before_anything_is_loaded(protocol, tmp_path):
    fabric, url, files = alone(), f"{protocol}://{tmp_path}", fsspec.filesystem(protocol)
    fabric.save_pretrained(url, tiny_lm(1), max_shard_size=1000)
    file = f"{tmp_path}/model-00002-of-00005.safetensors"
    data, model = files.cat_file(file), tiny_lm(2)
    for changed in (data.replace(b'"F32"', b'"I32"', 1), data[:-1] + bytes([data[-1] ^ 1])):
        files.pipe_file(file, changed)
        with pytest.raises(DamagedCheckpointError, match="00002-of-00005.safetensors is damaged: the checksum"):
            fabric.load_raw(url, model)
    assert_same(weights(model), weights(tiny_lm(2)))
    fabric.load_raw(url, model, verify=False)
    assert_same(model.embed.weight, tiny_lm(1).embed.weight)


@on_ranks(["ddp2", "fsdp3"])
def test_a_failed_export_raises_on_every_rank_and_leaves_the_old_one(fabric, tmp_path):
    fabric.save_pretrained(tmp_path / "old", _versioned(1), max_shard_size=1000)
    before, model = tree_of(tmp_path), fabric.setup(_versioned(2))
    for folder in ("old", "new"):
        disk_fills = [*[0] * 4, OSError(errno.ENOSPC, "No space left on device")]
        with (
            mock.patch.object(safetensors_writer, "_append", side_effect=disk_fills),
            pytest.raises(CheckpointIOError, match=f"{folder} could not be saved.*No space"),
        ):
            fabric.save_pretrained(tmp_path / folder, model, max_shard_size=1000)
    with pytest.raises(MismatchError, match="with the same arguments"):
        fabric.save_pretrained(tmp_path / "old", model, max_shard_size=1000 * (1 + fabric.global_rank))
    assert tree_of(tmp_path) == before
    fabric.barrier()

    with torch.no_grad():
        model.blocks[1].up.weight.mul_(1e7)
    with pytest.raises(CheckpointError, match="(?s)'blocks.1.up.weight' has .* too large for float16.*old.refused"):
        fabric.save_pretrained(tmp_path / "old", model, dtype=torch.float16)
    assert_same(fabric.load(tmp_path / "old.refused")["model"], weights(model))
    assert [name for name in tree_of(tmp_path) if not name.startswith("old.refused")] == before
    assert json.loads((tmp_path / "old/config.json").read_text()) == {"seed": 1}
    assert_same(exported(tmp_path / "old"), weights(tiny_lm(1)))


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return "note"


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ({"max_shard_size": "5 parsecs"}, ConfigError, "max_shard_size='5 parsecs' is not valid"),
        ({"max_shard_size": 0}, ConfigError, "max_shard_size=0 is not valid"),
        ({"max_shard_size": True}, ConfigError, "max_shard_size=True is not valid"),
        ({"dtype": torch.int8}, ConfigError, "dtype=torch.int8 is not valid"),
        ({"dtype": "bf16"}, ConfigError, "dtype='bf16' is not valid"),
        ({"model": "export"}, ConfigError, r"save_pretrained\(folder, model\) takes a torch.nn.Module"),
        ({"folder": __file__}, CheckpointError, "is a file, but save_pretrained writes a folder"),
        ({"model": nn.Linear(2, 2, device="meta")}, UsageError, "on the meta device"),
    ],
)
def test_what_cannot_be_exported_is_refused(arguments, error, match, tmp_path):
    with pytest.raises(error, match=match):
        alone().save_pretrained(**{"folder": tmp_path / "a", "model": nn.Linear(2, 2)} | arguments)
    assert tree_of(tmp_path) == []


def test_what_safetensors_cannot_hold_is_kept_as_a_checkpoint(tmp_path):
    with pytest.raises(UsageError, match="(?s)'_extra_state' is a str, which a safetensors file cannot.*a.refused"):
        alone().save_pretrained(tmp_path / "a", model := WithExtraState(2, 2))
    assert tree_of(tmp_path) == ["a.refused"]
    assert_same(alone().load(tmp_path / "a.refused")["model"]["weight"], model.weight)


# The model's own method


class TwoParts(nn.Sequential):
    """As a SentenceTransformer, it has a layout of its own, with a subfolder for each part."""

    def save_pretrained(self, folder):
        for name, part in self.named_children():
            os.mkdir(f"{folder}/{name}")
            Path(folder, name, "config.json").write_text(json.dumps({"kind": type(part).__name__}))
            if state := part.state_dict():
                safetensors.save_file(state, f"{folder}/{name}/part.safetensors", {"note": name})


@on_ranks(["single", "fsdp3"])
def test_a_model_with_a_format_of_its_own_writes_it_from_unsharded_weights(fabric, tmp_path):
    model = fabric.setup(TwoParts(torch.compile(nn.Linear(4, 5), backend="eager"), nn.Tanh()))
    fabric.save_pretrained(tmp_path, model, dtype=torch.bfloat16, max_shard_size=1)
    assert tree_of(tmp_path) == ["0", "0/config.json", "0/part.safetensors", "1", "1/config.json"]
    assert json.loads((tmp_path / "0/config.json").read_text()) == {"kind": "Linear"}
    expected = {name.rpartition(".")[2]: value.bfloat16() for name, value in weights(model).items()}
    assert_same(safetensors.load_file(tmp_path / "0/part.safetensors"), expected)
    assert b'"note":"0"' in (tmp_path / "0/part.safetensors").read_bytes()


@on_ranks(["ddp2"])
def test_a_failure_of_that_method_keeps_the_weights(fabric, tmp_path):
    model = fabric.setup(TwoParts(nn.Linear(4, 5)))
    with (
        mock.patch.object(TwoParts, "save_pretrained", side_effect=ZeroDivisionError("no tokenizer")),
        pytest.raises(CheckpointError, match="(?s)no tokenizer.*a.refused"),
    ):
        fabric.save_pretrained(tmp_path / "a", model)
    assert_same(fabric.load(tmp_path / "a.refused")["model"], weights(model))


class Exportable(nn.Linear):
    def save_pretrained(self, path, state_dict=None):
        if state_dict is None:
            state_dict = {name: value.full_tensor() for name, value in self.state_dict().items()}
        torch.save(state_dict, path)


@on_ranks(["fsdp2"], precision="bf16-true")
def test_the_models_own_method_works_on_rank_zero_with_unsharded_weights_or_on_all_ranks(fabric, tmp_path):
    model, path = fabric.setup(Exportable(4, 4)), tmp_path / str(fabric.global_rank)
    expected = weights(model)
    model.save_pretrained(path)
    assert_same(torch.load(path), expected)
    full = {name: value.float() for name, value in fabric.full_state_dict(model).items()}
    if fabric.is_global_zero:
        model.save_pretrained(path, full)
        model.module.save_pretrained(path, state_dict=full)
    fabric.barrier()
    model.save_pretrained(path, full)
    assert_same(torch.load(path), full)
    assert "save_pretrained" not in reduce_as_plain_module(model.module)[2]  # a launch returns it without the guard


@pytest.mark.cpu_only("on a device, ranks that were out of step raise again as they exit")
@on_ranks(["fsdp3"])
def test_the_models_own_method_on_rank_zero_alone_points_to_the_calls_that_work(fabric, tmp_path):
    inner = Exportable(4, 4)
    model = fabric.setup(nn.Sequential(inner))
    with pytest.raises(OutOfStepError, match=r"(?s)rank 0: model.save_pretrained.*fabric.save_pretrained.*full_state"):
        inner.save_pretrained(tmp_path / "a") if fabric.is_global_zero else fabric.barrier()
    with pytest.raises(OutOfStepError, match=r"Every rank must call fabric.full_state_dict\(\)"):
        fabric.full_state_dict(model) if fabric.is_global_zero else fabric.barrier()
