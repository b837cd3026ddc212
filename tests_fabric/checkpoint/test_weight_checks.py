"""Pretrained weights whose keys and shapes fit the model: each gives the model that was saved, or is refused."""

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import CheckpointError
from tests_fabric.helpers.harness import assert_close, assert_same, on_ranks, seeded, tiny_lm, weights
from tests_fabric.helpers.hugging_face import Auto, logits, lora, peft, tiny_llama, transformers

T5 = transformers.T5ForConditionalGeneration
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    tiny_llama(seed=1).save_pretrained(folder)
    return folder


def alone():
    return Fabric(accelerator="cpu")


def _t5():
    return T5(transformers.T5Config(vocab_size=1100, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2))


def _untied(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    return model


@pytest.fixture(scope="module")
def flan(tmp_path_factory):
    """As Flan-T5: its configuration ties the head, and its file has one of its own."""
    folder = tmp_path_factory.mktemp("flan")
    with seeded(1):
        model = _untied(_t5())
        nn.init.normal_(model.lm_head.weight)
    model.save_pretrained(folder)
    return folder


@on_ranks(["fsdp3"])
def test_weights_that_from_pretrained_would_untie_are_refused_until_they_are_untied(fabric, flan, tmp_path):
    with fabric.init_module(empty_init=True):
        model = _t5()
    with pytest.raises(CheckpointError, match="ties 'lm_head.weight' to 'shared.weight'.*Untie them"):
        fabric.load_raw(flan, model, strict=False)
    fabric.load_raw(flan, _untied(model))
    model, expected = fabric.setup(model), T5.from_pretrained(flan).state_dict()
    assert_same(weights(model), expected)
    fabric.save_pretrained(tmp_path, model)
    assert_same(T5.from_pretrained(tmp_path).state_dict(), expected)


def test_any_other_model_refuses_them_too(tmp_path):
    state, model = tiny_lm(1).state_dict(), tiny_lm(2)
    torch.save(state | {"head.weight": state["head.weight"].clone()}, tmp_path / "equal.pt")
    alone().load_raw(tmp_path / "equal.pt", model)
    torch.save(state | {"head.weight": state["head.weight"] + 1}, tmp_path / "different.pt")
    torch.save({"model": torch.load(tmp_path / "different.pt")}, tmp_path / "state.pt")
    with pytest.raises(CheckpointError, match="ties 'head.weight' to 'embed.weight'"):
        alone().load_raw(tmp_path / "different.pt", model)
    with pytest.raises(CheckpointError, match="ties 'head.weight' to 'embed.weight'"):
        alone().load(tmp_path / "state.pt", {"model": model})
    assert_same(model.embed.weight, state["head.weight"])


@on_ranks(["single", "fsdp3"])
def test_a_trained_copy_of_a_tied_head_starts_from_the_embedding(fabric, pretrained):
    for early in (True, False):
        with fabric.init_module(empty_init=True):
            model = peft.get_peft_model(tiny_llama(), lora(modules_to_save=["lm_head"]))
        model = model if early else fabric.setup(model)
        fabric.load_raw(pretrained, model)
        assert_close(logits(fabric.setup(model) if early else model), logits(tiny_llama(seed=1)))


def _prompt(kind, **options):
    return kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]), "LNTuningConfig"),
        (lambda: peft.TrainableTokensConfig(token_indices=[1], target_modules=["embed_tokens"]), "TrainableTokens"),
        (lambda: _prompt(peft.PromptTuningConfig, prompt_tuning_init="SAMPLE_VOCAB"), "prompt_tuning_init="),
        (lambda: lora(layer_replication=[(1, 2), (0, 1)]), "layer_replication="),
    ],
)
def test_an_adapter_that_starts_from_the_bases_weights_is_added_after_the_load(config, setting, pretrained):
    with pytest.raises(CheckpointError, match=f"With {setting}.*base model first"):
        alone().load_raw(pretrained, peft.get_peft_model(tiny_llama(), config()), strict=False)


def test_a_prompt_loads_unless_its_encoder_has_computed_it(tmp_path):
    def adapted(seed, config):
        base = tiny_llama()
        with seeded(seed):
            return peft.get_peft_model(base, config)

    saved, model = (adapted(seed, _prompt(peft.PromptTuningConfig)) for seed in (1, 2))
    alone().save_pretrained(tmp_path, saved)
    alone().load_raw(tmp_path, model)
    assert_same(logits(model), logits(saved))

    model = adapted(1, _prompt(peft.PromptEncoderConfig, encoder_hidden_size=8))
    alone().save_pretrained(tmp_path, model)
    with pytest.raises(CheckpointError, match="not the encoder's weights"):
        alone().load_raw(tmp_path, model)


def test_an_adapters_file_loads_beside_a_second_adapter_whatever_their_method(pretrained, tmp_path):
    def adapted():
        return peft.get_peft_model(Auto.from_pretrained(pretrained), lora(use_dora=True, modules_to_save=["norm"]))

    saved, model = adapted(), adapted()
    alone().save_pretrained(tmp_path, saved)
    model.add_adapter("second", lora())
    alone().load_raw(tmp_path, model)
    assert_same({key: model.state_dict()[key] for key in saved.state_dict()}, saved.state_dict())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_quantized_weight_is_not_loaded_without_its_scales(dtype, tmp_path):
    def dequantize(module, state, *_):
        state["weight"] = state["weight"].float() * state.pop("weight_scale")

    torch.save({"weight": torch.ones(2, 4).to(dtype), "weight_scale": torch.tensor(0.5)}, tmp_path / "weights.pt")
    model = nn.Linear(4, 2, bias=False)
    with pytest.raises(CheckpointError, match=f"'weight' is quantized to {dtype}.*'weight_scale'"):
        alone().load_raw(tmp_path / "weights.pt", model, strict=False)
    model.register_load_state_dict_pre_hook(dequantize)
    alone().load_raw(tmp_path / "weights.pt", model, strict=False)
    assert_same(model.weight, torch.full((2, 4), 0.5))


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ({"lora_alpha": 32}, "lora_alpha=32.*lora_alpha=8"),
        ({"use_rslora": True}, "use_rslora=True.*use_rslora=False"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern="),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'.*init_lora_weights=True"),
    ],
)
def test_an_adapter_with_other_settings_is_refused(setting, text, tmp_path):
    peft.get_peft_model(tiny_llama(), lora(**setting)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"adapter_config.json has {text}"):
        alone().load_raw(tmp_path, peft.get_peft_model(tiny_llama(), lora()), strict=False)


def test_settings_that_only_bear_on_training_may_differ(tmp_path):
    saved = peft.get_peft_model(tiny_llama(), lora(lora_dropout=0.1, init_lora_weights=False))
    saved.save_pretrained(tmp_path)
    alone().load_raw(tmp_path, model := peft.get_peft_model(tiny_llama(), lora(target_modules=".*[qv]_proj")))
    assert_same(logits(model), logits(saved))
    with pytest.raises(CheckpointError, match="holds an adapter, and the model has none"):
        alone().load_raw(tmp_path, tiny_llama())
