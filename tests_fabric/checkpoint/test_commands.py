"""`fabric inspect` and `fabric consolidate`."""

import argparse
import os

import pytest
import torch
from torch.utils.data import DataLoader

from tests_fabric.helpers.checkpoints import Trap, alone, both_kinds, contents, flip, new_state, run, train, tree_of
from tests_fabric.helpers.harness import JOBS, assert_same, python, tiny_lm, weights


def test_help_does_not_import_torch():
    script = """if True:
        import sys
        from fabric._cli import main
        for command in ([], ["inspect"], ["consolidate"]):
            main([*command, "--help"], standalone_mode=False)
        assert "torch" not in sys.modules
    """
    result = python("-c", script)
    assert result.returncode == 0 and "--output" in result.stdout, result.stderr


@both_kinds
def test_inspect(kind, tmp_path):
    fabric = alone(kind)
    state = train(fabric, new_state(fabric), 2) | {"loader": fabric.setup_dataloader(DataLoader(range(20), 4))}
    for number, _ in enumerate(state["loader"]):
        if number == 2:
            fabric.checkpoint(tmp_path, state, step=30)
    (path,) = tmp_path.iterdir()
    lines = run("inspect", path).splitlines()
    assert lines[0] == f"{path}: {'torch file' if kind == 'file' else 'sharded folder'}"
    wanted = {"checksums: ok", "step: 30", "step: 2", "  position: 12", "  epoch: 0", "model: 11 tensors, 2.9 kB"}
    assert wanted | {"  embed.weight: float32 [11, 8], 352 B", "      exp_avg: float32 [11, 8], 352 B"} <= set(lines)
    assert run("inspect", tmp_path).splitlines() == [f"{tmp_path} holds steps 30. The newest:", *lines]
    flip(path)
    assert "checksum does not match" in run("inspect", path, status=1)
    assert "no checkpoint at" in run("inspect", tmp_path / "nothing", status=1)


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes through /proc")
@pytest.mark.parametrize("form", ["file", "folder", "safetensors"])
def test_inspect_reads_no_tensor(form, tmp_path):
    state, path = {"big": torch.ones(2**22)}, tmp_path / "a"
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(state, path)
    else:
        alone(form).save(path, state)
    assert ("checksums: ok" in run("inspect", path)) == (form in ("file", "folder"))
    before = bytes_read()
    assert "big: float32 [4194304], 16.8 MB" in run("inspect", "--no-verify", path)
    assert bytes_read() - before < 2**22
    os.truncate(file := next(path.glob("*.distcp"), path), 2**23)
    assert str(file) in run("inspect", path, status=1)


def test_inspect_of_torchs_old_form(tmp_path):
    torch.save({"t": torch.ones(1000)}, path := tmp_path / "a", _use_new_zipfile_serialization=False)
    assert "t: float32 [1000], 4.0 kB" in run("inspect", path)
    os.truncate(path, 2000)
    assert "damaged" in run("inspect", path, status=1)


@both_kinds
def test_the_commands_run_no_pickle_unless_asked(kind, tmp_path):
    alone(kind).save(tmp_path / "a", {"args": argparse.Namespace(lr=1), "trap": Trap(tmp_path / "sprung"), "n": 1})
    report = run("inspect", tmp_path / "a")
    assert "args: Namespace(lr=1)" in report and "_spring (needs weights_only=False)" in report
    assert "--no-weights-only" in run("consolidate", tmp_path / "a", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    run("consolidate", tmp_path / "a", "--no-weights-only")
    assert (tmp_path / "sprung").exists()


def test_consolidate(tmp_path):
    def save(fabric):
        fabric.save(tmp_path / "a", train(fabric, new_state(fabric), 2))

    JOBS["fsdp3"].run(save)
    expected, output = alone().load(tmp_path / "a"), tmp_path / "a.consolidated"
    assert "Wrote" in run("consolidate", f"{tmp_path / 'a'}/")
    saved = torch.load(output, weights_only=True)
    assert saved["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    assert len(saved.pop("__fabric__")["ranks"]) == 3
    assert_same(saved, expected)
    assert saved["model"]["head.weight"] is saved["model"]["embed.weight"]
    alone().load(output, state := new_state(alone(), seed=5))
    assert_same(contents(state)["optimizer"], expected["optimizer"]["state"])

    before = output.read_bytes()
    assert "--force" in run("consolidate", tmp_path / "a", "--key", "model", status=1)
    assert "exists already" in run("consolidate", tmp_path / "a", "-o", tmp_path / "a", "--force", status=1)
    assert "['model', 'optimizer', 'step']" in run("consolidate", tmp_path / "a", "--key", "net", "--force", status=1)
    flip(tmp_path / "a", 100)
    assert "damaged" in run("consolidate", tmp_path / "a", "--force", status=1)
    assert output.read_bytes() == before
    flip(tmp_path / "a", 100)
    run("consolidate", tmp_path / "a", "--key", "model", "--force")
    assert_same(torch.load(output, weights_only=True), expected["model"])


@both_kinds
def test_consolidate_to_safetensors(kind, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    alone(kind).save(tmp_path / "a", {"net": tiny_lm(1), "ema": tiny_lm(2)})
    output = tmp_path / "new" / "é.safetensors"
    assert "--key one of ['net', 'ema']" in run("consolidate", tmp_path / "a", "-o", output, status=1)
    run("consolidate", tmp_path / "a", "-o", output, "--key", "ema")
    assert_same(safetensors.load_file(output), weights(tiny_lm(2)))
    assert tree_of(output.parent) == [output.name]
    (tmp_path / "ordinary").touch()
    assert output.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_plain_transformers_generates_from_a_consolidated_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(vocab_size=17, n_positions=16, n_embd=8, n_layer=2, n_head=2, **tokens)
    build, prompt = transformers.GPT2LMHeadModel, torch.tensor([[1, 2, 3]])

    def generate(model):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.eval().generate(prompt.to(model.device), max_new_tokens=4, **options)
        return output.sequences.cpu(), torch.stack(output.logits).cpu()

    def fine_tune(fabric):
        model = build(config)
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=0.1))
        fabric.backward(model(prompt.to(fabric.device), labels=prompt.to(fabric.device)).loss)
        optimizer.step()
        fabric.save(tmp_path / "a", {"model": model, "optimizer": optimizer, "step": 1})
        return generate(model)

    expected = JOBS["fsdp2"].run(fine_tune)[0]
    run("consolidate", tmp_path / "a", "--output", tmp_path / "hf" / "model.safetensors")
    config.save_pretrained(tmp_path / "hf")
    model, report = build.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values()) and model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(generate(model), expected)
    run("consolidate", tmp_path / "a")
    (model := build(config)).load_state_dict(torch.load(tmp_path / "a.consolidated", weights_only=True)["model"])
    torch.testing.assert_close(generate(model), expected)
