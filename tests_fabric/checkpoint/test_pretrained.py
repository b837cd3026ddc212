"""`load_raw` of Hugging Face folders: files, keys, memory and errors. Real models are in the last test."""

import functools
import http.server
import itertools
import json
import logging
import os
import re
import resource
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric._checkpoint.format import safetensors_file, stored_tensor
from fabric._parallel.placement import is_deferred
from fabric._setup import replay
from fabric.errors import (
    CheckpointError,
    CheckpointKeyError,
    CheckpointNotFoundError,
    ConfigError,
    DamagedCheckpointError,
)
from tests_fabric.helpers.constructors import values_of
from tests_fabric.helpers.harness import (
    JOBS,
    TinyLM,
    assert_close,
    assert_same,
    jobs,
    on_ranks,
    tiny_lm,
    token_batches,
    weights,
)

safetensors = pytest.importorskip("safetensors.torch")


def write_folder(folder, state, parts=3, kind="safetensors"):
    """As `save_pretrained` does, with the tied weight stored once."""
    folder.mkdir()
    keys = [key for key in state if key != "head.weight"]
    stem, save = ("model", safetensors.save_file) if kind == "safetensors" else ("pytorch_model", torch.save)
    names = [f"{stem}-{part + 1:05}-of-{parts:05}.{kind}" for part in range(parts)] if parts > 1 else [f"{stem}.{kind}"]
    for part, name in enumerate(names):
        save({key: state[key] for key in keys[part::parts]}, folder / name)
    if parts > 1:
        index = {"metadata": {}, "weight_map": dict(zip(keys, itertools.cycle(names)))}
        (folder / f"{stem}.{kind}.index.json").write_text(json.dumps(index))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", tiny_lm(1).state_dict())


def loaded(fabric, path, early, build=TinyLM, **options):
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        model = build()
    if early:
        fabric.load_raw(path, model, **options)
    model = fabric.setup(model)
    if not early:
        fabric.load_raw(path, model, **options)
    return model


def _every_form(fabric, root):
    expected, tokens = tiny_lm(1).bfloat16().float(), token_batches(1)[0][0]
    for path, early in itertools.product(["many", "many/model.safetensors.index.json", "one", "bin"], [True, False]):
        model = loaded(fabric, root / path, early)
        assert_same(weights(model), expected.state_dict())
        assert model.head.weight is model.embed.weight
    assert_close(model(fabric.to_device(tokens)), expected(tokens))
    fabric.load_raw(root / "other", model)  # while FSDP's root is gathered
    assert_close(model(fabric.to_device(tokens)), tiny_lm(2)(tokens))


@jobs(["single", "zero2", "fsdp3", "tp2x2-fsdp"])
def test_a_folder_or_its_index_loads_before_or_after_set_up(job, tmp_path):
    state = tiny_lm(1).bfloat16().state_dict()
    write_folder(tmp_path / "many", state)
    write_folder(tmp_path / "one", tiny_lm(1).bfloat16().float().state_dict(), parts=1)
    write_folder(tmp_path / "bin", state, kind="bin")
    write_folder(tmp_path / "other", tiny_lm(2).state_dict())
    job.run(_every_form, tmp_path)


@contextmanager
def counting_reads():
    """The size of each read from a safetensors file."""
    sizes, read_into = [], stored_tensor.OpenFile.read_into

    def counted(file, buffer, start):
        sizes.append(len(buffer))
        read_into(file, buffer, start)

    with mock.patch.object(stored_tensor.OpenFile, "read_into", counted):
        yield sizes


def _layers():
    return nn.Sequential(*[nn.Linear(1024, 768, bias=False) for _ in range(12)])


def _kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _bytes_and_memory(fabric, folder, meta_device):
    size = 12 * 1024 * 768 * 4
    with fabric.init_module(empty_init=True):
        first_layer = nn.Sequential(nn.Linear(1024, 768, bias=False))
    fabric.load_raw(folder, first_layer, strict=False)
    fabric.setup(first_layer)  # by now the imports and the pages of torch's code are resident, and do not count below
    for early in (True, False):
        with counting_reads() as sizes, mock.patch.object(replay, "replay", wraps=replay.replay) as replayed:
            before = _kilobytes("VmRSS")
            with torch.device("meta") if meta_device else fabric.init_module(empty_init=True):
                model = _layers()
            if early:
                fabric.load_raw(folder, model)
                assert sum(sizes) < 4096 and _kilobytes("VmRSS") - before < size / 1024 / 3
            model = fabric.setup(model)
            if not early:
                fabric.load_raw(folder, model)
            assert size / 2 / 3 < sum(sizes) < size / 2 / 3 + 4096  # its own rows of the bf16 files, and the headers
            assert not early or not replayed.called
        assert all(parameter.to_local().eq(3).all() for parameter in model.parameters())


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's account of memory")
@pytest.mark.parametrize("meta_device", [False, True])
def test_a_rank_reads_only_its_shards_and_a_load_before_set_up_replays_nothing(meta_device, tmp_path):
    state = {f"{index}.weight": torch.full((768, 1024), 3, dtype=torch.bfloat16) for index in range(12)}
    JOBS["fsdp3"].run(_bytes_and_memory, write_folder(tmp_path / "model", state), meta_device)


@on_ranks(["fsdp2"], precision="bf16-true")
def test_a_model_that_is_loaded_before_set_up_can_be_changed_and_outlives_its_files(fabric, folder):
    expected = tiny_lm(1).bfloat16()
    with fabric.init_module(empty_init=True):
        model, inside = TinyLM(), TinyLM()
        fabric.load_raw(folder, inside)
    assert all(parameter.record.memory is None for parameter in inside.parameters())
    fabric.load_raw(folder, model)
    fabric.barrier()
    for file in folder.iterdir() if fabric.is_global_zero else ():
        file.unlink()
    assert_same(weights(fabric.setup(inside)), expected.state_dict())
    for either in (model, expected):
        either.embed.weight.data[3:] = either.embed.weight.data[:3].mean(0)
    assert_same(weights(fabric.setup(model)), expected.state_dict())


def test_parts_of_a_tensor_are_read_in_blocks(tmp_path):
    state = {"cube": torch.arange(210.0).view(7, 5, 6), "scalar": torch.tensor(True), "empty": torch.zeros(0, 3)}
    safetensors.save_file(state, tmp_path / "a.safetensors")
    with mock.patch.object(stored_tensor, "_LOCAL_BLOCK", 250):
        stored = safetensors_file.open_tensors(safetensors_file.StoragePath.of(tmp_path / "a.safetensors"))
    assert_same({name: tensor[...] for name, tensor in stored.items()}, state)
    index, target = (slice(1, 6), slice(2, 4), slice(0, 6)), torch.empty(5, 2, 6, dtype=torch.float64)
    with counting_reads() as sizes:
        stored["cube"].read_into(target, index)
    assert sizes == [240, 240, 120]
    assert_same(target, state["cube"][index].double())


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


class _WithRanges(_Quiet):
    def do_GET(self):
        file, wanted = Path(self.translate_path(self.path)), re.findall(r"\d+", self.headers.get("Range", ""))
        if not (wanted and file.is_file()):
            assert file.suffix != ".safetensors" or not file.exists(), "it is downloaded whole"
            return super().do_GET()
        data = file.read_bytes()[int(wanted[0]) : int(wanted[1]) + 1 if wanted[1:] else None]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
@pytest.mark.parametrize("handler", [None, _Quiet, _WithRanges])
def test_a_folder_at_a_url(handler, kind, tmp_path):
    write_folder(tmp_path / "model", tiny_lm(1).state_dict(), kind=kind)
    if handler is None:
        fsspec.filesystem("memory").put(str(tmp_path / "model"), url := f"memory://{tmp_path.name}", recursive=True)
        model = loaded(Fabric(accelerator="cpu"), url, early=False)
    else:
        pytest.importorskip("aiohttp")
        with http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)
        ) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                model = loaded(Fabric(accelerator="cpu"), f"http://127.0.0.1:{server.server_port}/model", early=False)
            finally:
                server.shutdown()
    assert_same(weights(model), tiny_lm(1).state_dict())


LAST, INDEX = "model-00003-of-00003.safetensors", "model.safetensors.index.json"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def _rewritten(change):
    return lambda file: safetensors.save_file(change(safetensors.load(file.read_bytes())), file)


def _pipe(file):
    file.unlink()
    os.mkfifo(file)


def _listing(name):
    return lambda file: file.write_text(json.dumps({"weight_map": {"embed.weight": name}}))


def _with_header(header, length=None):
    def damage(file):
        file.write_bytes((length or len(header)).to_bytes(8, "little") + header)
        os.truncate(file, 8 + (length or len(header)) + 8)

    return damage


def _offsets(*ranges):
    entries = {str(key): {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for key, (a, b) in enumerate(ranges)}
    return _with_header(json.dumps(entries).encode())


@contextmanager
def _little_memory():
    """The oversized files are sparse, and must be refused unread."""
    before, statm = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if statm.exists():
        used = int(statm.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("name", "damage", "error", "text"),
    [
        (LAST, Path.unlink, CheckpointNotFoundError, f"lacks {LAST}"),
        (LAST, lambda file: os.truncate(file, file.stat().st_size - 1), DamagedCheckpointError, f"{LAST}.*truncated"),
        (LAST, lambda file: os.truncate(file, 30), DamagedCheckpointError, f"{LAST}.*truncated"),
        (LAST, lambda file: os.truncate(file, 0), DamagedCheckpointError, f"{LAST}.*empty"),
        (LAST, lambda file: file.write_bytes(LFS), DamagedCheckpointError, f"{LAST} is a Git LFS pointer"),
        (LAST, _rewritten(lambda state: dict(list(state.items())[1:])), CheckpointError, f"{LAST} lacks"),
        (LAST, _rewritten(lambda state: state | {"new": torch.ones(1)}), CheckpointKeyError, r"keys \['new'\]"),
        (LAST, _rewritten(lambda state: {key: state[key][1:] for key in state}), CheckpointError, "has shape"),
        (LAST, _pipe, DamagedCheckpointError, f"{LAST}.*a pipe"),
        (LAST, _offsets((0, 8), (4, 8)), DamagedCheckpointError, f"{LAST}.*'1' overlaps"),
        (LAST, _offsets((0, 2), (4, 8)), DamagedCheckpointError, f"{LAST}.*'1' follows a gap"),
        (LAST, _with_header(b"{", 3 * 2**30), DamagedCheckpointError, f"{LAST}.*the limit is 33,554,432"),
        (LAST, _with_header(b'{"a":' * 10**5), DamagedCheckpointError, f"{LAST}.*cannot be understood"),
        (INDEX, _pipe, DamagedCheckpointError, f"{INDEX}.*a pipe"),
        (INDEX, _listing("../other.bin"), DamagedCheckpointError, "'../other.bin', which is outside its folder"),
        (INDEX, _listing(__file__), DamagedCheckpointError, "which is outside its folder"),
        (INDEX, lambda file: os.truncate(file, 3 * 2**30), DamagedCheckpointError, f"{INDEX}.*limit.*67,108,864"),
        (INDEX, lambda file: file.write_text("[" * 10**5), DamagedCheckpointError, f"{INDEX}.*weight_map"),
        (INDEX, Path.unlink, CheckpointNotFoundError, f"nor {INDEX}"),
        (INDEX, lambda file: file.write_bytes(LFS), DamagedCheckpointError, f"{INDEX} is a Git LFS pointer"),
        (INDEX, lambda file: os.truncate(file, 30), DamagedCheckpointError, f"{INDEX}.*weight_map"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_changed(name, damage, error, text, folder):
    damage(folder / name)
    fabric, model = Fabric(accelerator="cpu"), tiny_lm(2)
    with pytest.raises(error, match=text), _little_memory():
        fabric.load_raw(folder, model)
    assert_same(weights(model), tiny_lm(2).state_dict())


def test_the_links_of_the_hubs_cache_are_followed(folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(f"../model/{file.name}")
    Fabric(accelerator="cpu").load_raw(snapshot, model := tiny_lm(2))
    assert_same(weights(model), tiny_lm(1).state_dict())


def test_variants(folder):
    fabric, model = Fabric(accelerator="cpu"), tiny_lm(4)
    (folder / INDEX).rename(index := folder / "model.safetensors.index.fp16.json")
    for path in (folder, index):  # a folder's only weights need not be named
        fabric.load_raw(path, loaded := tiny_lm(4))
        assert_same(weights(loaded), tiny_lm(1).state_dict())
    safetensors.save_model(tiny_lm(2), folder / "model.ema.safetensors")
    for variant in (None, "bf16"):
        with pytest.raises(CheckpointNotFoundError, match=rf"variant={variant!r}. Its variants are \['ema', 'fp16'\]"):
            fabric.load_raw(folder, model, variant=variant)
    safetensors.save_model(tiny_lm(3), folder / "model.safetensors")
    for variant, seed in (("fp16", 1), ("ema", 2), (None, 3)):
        fabric.load_raw(folder, model, variant=variant)
        assert_same(weights(model), tiny_lm(seed).state_dict())


def test_the_usual_mistakes_are_told_a_way_that_works(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fabric, model = Fabric(accelerator="cpu"), tiny_lm(2)
    with pytest.raises(CheckpointNotFoundError, match=r"snapshot_download\('openai-community/gpt2'\)"):
        fabric.load_raw("openai-community/gpt2", model)
    with pytest.raises(CheckpointError, match="load_raw"):
        fabric.load(folder, {"model": model})
    torch.save({"epoch": 1, "net": tiny_lm(1).state_dict()}, "nested.pt")
    for strict in (True, False):
        with pytest.raises(CheckpointKeyError, match=r"fabric.load\(path, \{'net': model\}\)"):
            fabric.load_raw("nested.pt", model, strict)
    fabric.load("nested.pt", {"net": model})
    assert_same(weights(model), tiny_lm(1).state_dict())


@on_ranks(["fsdp2"])
def test_a_read_that_fails_later_on_one_rank_says_so_on_all(fabric, folder):
    model, read_into = fabric.setup(tiny_lm(2)), stored_tensor.StoredTensor.read_into

    def failing(stored, target, index):
        if fabric.global_rank == 1 and stored.shape == (8, 16):
            raise OSError(5, "Input/output error")
        read_into(stored, target, index)

    partly = pytest.raises(CheckpointError, match="partly loaded, since 'blocks.*down.weight'.*Input/output error")
    with mock.patch.object(stored_tensor.StoredTensor, "read_into", failing), partly:
        fabric.load_raw(folder, model)


class Headed(nn.Module):
    base_model_prefix = "body"

    def __init__(self):
        super().__init__()
        self.body, self.score = TinyLM(), nn.Linear(11, 2)


def test_prefixes_and_renaming(folder, tmp_path):
    fabric, expected = Fabric(accelerator="cpu"), tiny_lm(1).state_dict()
    with pytest.raises(
        CheckpointKeyError, match=r"missing keys \['score.weight', 'score.bias'\], unexpected keys \[\]"
    ):
        fabric.load_raw(folder, Headed())
    fabric.load_raw(folder, model := Headed(), strict=False)
    assert_same(weights(model.body), expected)

    torch.save(model.state_dict(), path := tmp_path / "headed.pt")
    with pytest.raises(CheckpointKeyError, match="`rename`"):
        fabric.load_raw(path, body := tiny_lm(2))
    fabric.load_raw(path, body, rename=lambda key: key.removeprefix("body.") if key.startswith("body.") else None)
    assert_same(weights(body), expected)
    with pytest.raises(CheckpointKeyError, match="rename gives both"):
        fabric.load_raw(path, body, rename=lambda key: "same")
    for wrong in ({"a": "b"}, lambda key: True):
        with pytest.raises(ConfigError, match="rename"):
            fabric.load_raw(path, body, rename=wrong)


@on_ranks(["single", "fsdp3"])
def test_what_a_load_that_is_not_strict_leaves_out_is_returned_and_reported(fabric, tmp_path):
    path = tmp_path / "headed.pt"
    if fabric.is_global_zero:
        state = {f"body.{key}": value for key, value in tiny_lm(1).state_dict().items() if "blocks.1." not in key}
        torch.save(state | {"score.weight": torch.ones(5, 11), "score.bias": torch.ones(5), "old": torch.ones(1)}, path)
    fabric.barrier()
    for early in (True, False):
        with fabric.init_module(empty_init=True):
            model = Headed()
        model = model if early else fabric.setup(model)
        with mock.patch.object(logging.getLogger("fabric"), "info") as info:
            result = fabric.load_raw(path, model, strict=False)
        after = weights(fabric.setup(model) if early else model)
        assert result.missing_keys == [key for key in after if key.startswith("body.blocks.1.")]
        assert (result.unexpected_keys, result.mismatched_keys) == (["old"], ["score.weight", "score.bias"])
        assert_same(after["body.head.weight"], tiny_lm(1).embed.weight)
        assert 0 < after["score.weight"].abs().max() < 1
        report = r"not in the file: body.blocks.1.\*\n  1 not in the model: old\n  2 of another shape: score.\*"
        assert [bool(re.search(report, call.args[0])) for call in info.mock_calls] == [True] * fabric.is_global_zero


@on_ranks(["fsdp3", "tp2x2-fsdp"])
def test_load_state_dict_of_a_sharded_model_takes_full_tensors(fabric):
    model, tokens = fabric.setup(tiny_lm()), token_batches(1)[0][0]
    for seed in (1, 2):  # the second time, FSDP's root is gathered
        model.load_state_dict(state := tiny_lm(seed).state_dict())
        assert all(type(value) is torch.Tensor for value in state.values())
        assert_same(weights(model), state)
        assert_close(model(fabric.to_device(tokens)), tiny_lm(seed)(tokens))
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for embed.weight"):
        model.load_state_dict(tiny_lm(vocabulary=12).state_dict())


# Real models


def _real_models():
    """For each kind, a function that builds one."""
    import transformers as hf

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2}
    llama = hf.LlamaConfig(**sizes, intermediate_size=24, tie_word_embeddings=True, pad_token_id=0)
    mixtral = hf.MixtralConfig(**sizes, intermediate_size=8, num_key_value_heads=1, num_local_experts=11)
    t5 = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    return {
        "llama": functools.partial(hf.AutoModelForCausalLM.from_config, llama),
        "gpt2": functools.partial(hf.GPT2LMHeadModel, hf.GPT2Config(**sizes, n_positions=9, **tokens)),
        "bert": functools.partial(hf.BertForMaskedLM, hf.BertConfig(**sizes, intermediate_size=24)),
        "pythia": functools.partial(hf.GPTNeoXForCausalLM, hf.GPTNeoXConfig(**sizes, intermediate_size=24)),
        "mixtral": functools.partial(hf.MixtralForCausalLM, mixtral),
        "t5": functools.partial(hf.T5ForConditionalGeneration, t5),
    }


def _with_lora(model, **options):
    import peft

    targets = ["q_proj", "v_proj", "embed_tokens"]
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def _seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def _check_real_models(fabric, root):
    import transformers as hf

    for name, build in _real_models().items():
        with fabric.init_module(empty_init=True):
            model = _seeded(build)
        assert all(is_deferred(parameter) for parameter in model.parameters() if parameter.dim() > 1)
        expected = values_of(model)
        assert_same(weights(fabric.setup(model)), expected)
        for early in (True, False):
            assert_same(weights(loaded(fabric, root / name, early, build)), _seeded(build, 1).state_dict())

    llama = _real_models()["llama"]
    with fabric.init_module(empty_init=True):
        model = hf.AutoModelForCausalLM.from_pretrained(root / "llama")
    assert_same(weights(fabric.setup(model)), _seeded(llama, 1).state_dict())
    assert_same(weights(loaded(fabric, root / "base", False, llama)), _seeded(llama, 1).state_dict())
    base = loaded(fabric, root / "llama", True, lambda: llama().model)
    assert_same(weights(base), _seeded(llama, 1).model.state_dict())

    def adapted():
        return _with_lora(llama(), modules_to_save=["post_attention_layernorm", "down_proj"])

    expected = _with_lora(_seeded(llama, 1), modules_to_save=["post_attention_layernorm", "down_proj"]).state_dict()
    with fabric.init_module(empty_init=True):
        expected |= {key: value for key, value in values_of(_seeded(adapted)).items() if "lora_" in key}
    for early in (True, False):
        assert_same(weights(model := loaded(fabric, root / "llama", early, adapted)), expected)
    fabric.load_raw(root / "adapter", model)
    trained = {key: value for key, value in _seeded(adapted, 2).named_parameters() if value.requires_grad}
    assert_same({key: value for key, value in weights(model).items() if key in trained}, trained)

    # DoRA's magnitudes are the norms of the base's weights.
    with pytest.raises(CheckpointError, match="use_dora=True.*base model first"):
        loaded(fabric, root / "llama", True, lambda: _with_lora(llama(), use_dora=True))
    with fabric.init_module(empty_init=True):
        model = llama()
    fabric.load_raw(root / "llama", model)
    pretrained = _seeded(llama, 1)
    expected = _seeded(lambda: _with_lora(pretrained, use_dora=True)).state_dict()
    assert_same(weights(fabric.setup(_seeded(lambda: _with_lora(model, use_dora=True)))), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_transformers_and_peft(tmp_path):
    pytest.importorskip("peft")
    for name, build in _real_models().items():
        _seeded(build, 1).save_pretrained(tmp_path / name, max_shard_size="8KB")
    llama = _real_models()["llama"]
    _seeded(llama, 1).model.save_pretrained(tmp_path / "base")
    adapted = _seeded(lambda: _with_lora(llama(), modules_to_save=["post_attention_layernorm", "down_proj"]), 2)
    adapted.save_pretrained(tmp_path / "adapter")
    JOBS["fsdp3"].run(_check_real_models, tmp_path)
