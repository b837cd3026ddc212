"""transformers, peft and diffusers load what save_pretrained writes, and compute the same with it."""

import json
from functools import partial

import pytest
import torch

from fabric.errors import OutOfStepError, UsageError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.checkpoints import alone, tree_of
from tests_fabric.helpers.harness import Job, assert_same, on_ranks, seeded, weights
from tests_fabric.helpers.hugging_face import Auto, logits, lora, peft, tiny_llama, transformers

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.cpu_only("each rank would spend seconds on imports; test_finetuning.py covers devices")


def from_pretrained(folder, kind=Auto):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@on_ranks(["single", "fsdp3"])
def test_a_transformers_model(fabric, tmp_path):
    model = tiny_llama()
    model.generation_config.max_new_tokens = 5
    model = fabric.setup(model)
    fabric.save_pretrained(tmp_path / "one", model)
    fabric.save_pretrained(tmp_path / "many", model, dtype=torch.bfloat16, max_shard_size="4KB")
    loaded = from_pretrained(tmp_path / "one")
    assert_same(logits(loaded), logits(tiny_llama()))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert "lm_head.weight" not in safetensors.load_file(tmp_path / "one/model.safetensors")
    assert (loaded.config.architectures, loaded.generation_config.max_new_tokens) == (["LlamaForCausalLM"], 5)
    assert_same(weights(from_pretrained(tmp_path / "many")), weights(tiny_llama().bfloat16()))
    assert model.config.architectures is None and model.config.dtype is None  # the live model is left alone


def test_weights_that_the_configuration_does_not_tie_are_kept_under_both_names(tmp_path):
    model = tiny_llama(tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    alone().save_pretrained(tmp_path, model)
    assert_same(logits(from_pretrained(tmp_path)), logits(model))


def test_experts_that_transformers_fuses_when_it_loads_them(tmp_path):
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    model = Auto.from_config(config)
    alone().save_pretrained(tmp_path, model)
    assert_same(weights(from_pretrained(tmp_path)), weights(model))


ADAPTERS = {
    "lora": partial(lora, bias="all"),
    "dora with a head": partial(lora, use_dora=True, modules_to_save=["lm_head"], task_type=None),
    "embeddings": partial(lora, target_modules=["embed_tokens"]),
    "ia3": partial(peft.IA3Config, task_type="CAUSAL_LM"),
    "prompt": partial(peft.PromptEncoderConfig, num_virtual_tokens=3, encoder_hidden_size=8, task_type="CAUSAL_LM"),
}


def _base():
    return tiny_llama(tie_word_embeddings=False, attention_bias=True)


def _trained(config):
    with seeded(1), torch.no_grad():
        model = peft.get_peft_model(_base(), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Position ids", "error:The adapter leaves")
@on_ranks(["single", "fsdp3"])
def test_an_adapter_is_the_one_that_peft_writes(fabric, tmp_path):
    for name, config in ADAPTERS.items():
        ours, theirs = tmp_path / name, tmp_path / f"{name} by rank {fabric.global_rank}"
        fabric.save_pretrained(ours, fabric.setup(_trained(config())), max_shard_size=100)
        _trained(config()).save_pretrained(theirs)
        assert tree_of(ours) == ["adapter_config.json", "adapter_model.safetensors"]
        assert_same(*(safetensors.load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
        assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)
        assert_same(logits(peft.PeftModel.from_pretrained(_base(), ours)), logits(_trained(config())))


def _several_adapters(fabric, folder):
    def build():
        model = _trained(lora())
        model.add_adapter("second", lora(r=2, init_lora_weights=False))
        return model

    fabric.save_pretrained(folder, fabric.setup(build()))
    loaded = peft.PeftModel.from_pretrained(_base(), folder)
    loaded.load_adapter(folder / "second", "second")
    assert_same(weights(loaded), weights(build()))


def test_several_adapters_with_offloaded_shards(tmp_path):
    Job(partial(FSDPStrategy, cpu_offload=True), 2).run(_several_adapters, tmp_path)


def test_an_adapter_that_transformers_has_added(tmp_path):
    model = _base()
    model.add_adapter(lora(init_lora_weights=False))
    alone().save_pretrained(tmp_path, model)
    assert_same(logits(peft.PeftModel.from_pretrained(_base(), tmp_path)), logits(model))


@on_ranks(["single", "fsdp2"])
def test_a_base_weight_that_was_trained_is_kept_and_the_export_refused(fabric, tmp_path):
    model = _trained(lora())
    norm = model.get_base_model().model.norm.requires_grad_(True)
    torch.nn.init.constant_(norm.weight, 2.0)
    expected, model = logits(model), fabric.setup(model)
    adapters = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    optimizer = fabric.setup_optimizers(torch.optim.SGD(adapters))
    fabric.save_pretrained(tmp_path / "untrained", model)  # it requires grad, but nothing steps it
    optimizer.add_param_group({"params": list(norm.parameters())})
    with pytest.raises(UsageError, match="lacks 1 trained parameter.*model.norm.weight"):
        fabric.save_pretrained(tmp_path, model)
    loaded = peft.PeftModel.from_pretrained(_base(), tmp_path)
    fabric.load_raw(tmp_path / "trained_base_weights", loaded, strict=False)
    assert_same(logits(loaded), expected)


def test_an_old_adapter_is_not_applied_to_the_merged_model(tmp_path, caplog):
    model = _trained(lora())
    alone().save_pretrained(tmp_path, model)
    merged = model.merge_and_unload()
    alone().save_pretrained(tmp_path, merged)
    assert "held an adapter" in caplog.text
    assert_same(logits(from_pretrained(tmp_path)), logits(merged))
    assert {"adapter_config.json.old", "adapter_model.safetensors"} < set(tree_of(tmp_path))


@on_ranks(["fsdp2"])
def test_the_libraries_own_save_pretrained(fabric, tmp_path):
    full, adapted = fabric.setup(tiny_llama()), fabric.setup(_trained(lora()))
    for name, model in (("full", full), ("adapter", adapted)):
        state_dict = fabric.full_state_dict(model)
        if fabric.is_global_zero:
            model.save_pretrained(tmp_path / name, state_dict=state_dict)
        fabric.barrier()
    adapted.save_pretrained(tmp_path / "by all", is_main_process=fabric.is_global_zero)
    fabric.barrier()
    assert_same(logits(from_pretrained(tmp_path / "full")), logits(tiny_llama()))
    for name in ("adapter", "by all"):
        assert_same(logits(peft.PeftModel.from_pretrained(_base(), tmp_path / name)), logits(_trained(lora())))

    for model in (full, adapted, adapted.module, adapted.base_model):
        with pytest.raises(OutOfStepError, match=r"Call fabric.save_pretrained\(folder, model\) on every rank"):
            model.save_pretrained(tmp_path / "alone") if fabric.is_global_zero else fabric.barrier()
    assert not (tmp_path / "alone").exists()
    for model in (full, fabric.setup(tiny_llama(vocab_size=24))):  # with uneven and with even shards
        with pytest.raises(UsageError, match=r"its weights are sharded.*fabric.save_pretrained"):
            model.save_pretrained(tmp_path / "shards")


def _pipeline(fabric, folder):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks)
    if fabric.is_global_zero:
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    unet = fabric.setup(unet)
    with torch.no_grad():
        unet.conv_in.weight.add_(1)
    for size in ("10KB", "5GB"):
        fabric.save_pretrained(folder / "unet", unet, max_shard_size=size)
        assert_same(weights(diffusers.DiffusionPipeline.from_pretrained(folder).unet), weights(unet))
    assert json.loads((folder / "unet/config.json").read_text())["_class_name"] == "UNet2DModel"


@pytest.mark.slow
def test_a_model_of_a_diffusers_pipeline(tmp_path):
    assert pytest.importorskip("diffusers").DDPMPipeline  # imported before the ranks are forked
    Job(FSDPStrategy, 2).run(_pipeline, tmp_path)


@pytest.mark.slow
def test_quantized_weights_that_from_pretrained_could_not_load_are_refused(tmp_path):
    bitsandbytes, quantization = pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao.quantization")
    model = tiny_llama()
    model.model.layers[0].mlp.up_proj = bitsandbytes.nn.Linear4bit(16, 20, bias=False).to("cpu")
    with pytest.raises(UsageError, match="up_proj.weight' is quantized, but the model's configuration does not say"):
        alone().save_pretrained(tmp_path, model)
    with pytest.raises(ValueError, match="would round the scales"):
        alone().save_pretrained(tmp_path, model.model.layers[0].mlp.up_proj, dtype=torch.bfloat16)
    model = tiny_llama()
    quantization.quantize_(model.model.layers, quantization.Int8WeightOnlyConfig())
    with pytest.raises(UsageError, match="q_proj.weight' is a .*Tensor, which a safetensors file cannot hold"):
        alone().save_pretrained(tmp_path, model)
    assert tree_of(tmp_path) == []
