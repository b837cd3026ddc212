"""transformers, peft and diffusers load what save_pretrained writes, and compute the same with it."""

import json
from functools import partial

import pytest
import torch
from torch import nn

from fabric.errors import CheckpointError, OutOfStepError, UsageError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.checkpoints import alone, tree_of
from tests_fabric.helpers.harness import Job, assert_same, jobs, on_ranks, seeded, weights
from tests_fabric.helpers.hugging_face import Auto, logits, lora, peft, tiny_llama, transformers

safetensors = pytest.importorskip("safetensors.torch")
Mixtral, ViT = transformers.MixtralForCausalLM, transformers.ViTModel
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


def _renamed_and_fused():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    with seeded(0):
        mixtral = transformers.MixtralConfig(**sizes, vocab_size=23, num_key_value_heads=2, num_local_experts=3)
        return [Mixtral(mixtral), ViT(transformers.ViTConfig(**sizes, image_size=4, patch_size=2))]


@on_ranks(["single", "fsdp3"])
def test_renamed_and_fused_weights_get_their_published_names(fabric, tmp_path):
    for model, expected in zip(_renamed_and_fused(), _renamed_and_fused(), strict=True):
        ours, theirs = tmp_path / "ours", tmp_path / str(fabric.global_rank)
        fabric.save_pretrained(ours, fabric.setup(model), max_shard_size=1500)  # which divides a layer's experts
        expected.save_pretrained(theirs, max_shard_size="1GB")
        if fabric.is_global_zero:
            files = [safetensors.load_file(file) for file in ours.glob("*.safetensors")]
            found = {name: tensor for file in files for name, tensor in file.items()}
            assert_same(found, safetensors.load_file(theirs / "model.safetensors"))
            assert found.keys() != expected.state_dict().keys()
        assert_same(weights(from_pretrained(ours, type(expected))), weights(expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "lm_head", nn.Linear(16, 5, bias=False)),
        lambda model: setattr(model, "value_head", nn.Linear(16, 1)),
        lambda model: model.model.layers.pop(1),
    ],
)
def test_a_model_that_its_configuration_does_not_describe_is_kept_and_refused(change, tmp_path):
    alone().save_pretrained(tmp_path / "a", model := _base())
    change(model)
    with pytest.raises(UsageError, match="(?s)from_pretrained would not give this model back.*a.refused"):
        alone().save_pretrained(tmp_path / "a", model)
    assert_same(alone().load(tmp_path / "a.refused")["model"], weights(model))
    assert_same(weights(from_pretrained(tmp_path / "a")), weights(_base()))


def test_a_head_for_other_labels_needs_no_rename(tmp_path):
    def classifier(labels):
        return transformers.LlamaForSequenceClassification(tiny_llama(num_labels=labels).config)

    (saved := classifier(2)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"'score.weight' has shape \[2, 16\] there.*strict=False"):
        alone().load_raw(tmp_path, model := classifier(5))
    assert alone().load_raw(tmp_path, model, strict=False) == ([], [], ["score.weight"])
    assert_same(weights(model.model), weights(saved.model))


def test_a_wrapper_does_not_pose_as_the_model_inside_it(tmp_path):
    wrapper = nn.Sequential(tiny_llama(1))
    wrapper.config = wrapper[0].config
    alone().save_pretrained(tmp_path / "wrapper", wrapper)
    assert "config.json" not in tree_of(tmp_path / "wrapper")
    alone().load_raw(tmp_path / "wrapper", loaded := nn.Sequential(tiny_llama(2)))
    assert_same(weights(loaded), weights(wrapper))

    tiny_llama().save_pretrained(tmp_path / "inner")
    with pytest.raises(UsageError, match="LlamaForCausalLM is only a part of this model"):
        alone().save_pretrained(tmp_path / "inner", wrapper)
    assert_same(weights(from_pretrained(tmp_path / "inner")), weights(tiny_llama()))


def test_generation_settings_come_with_the_weights_and_go_to_the_export(tmp_path):
    chat = tiny_llama()
    chat.generation_config = transformers.GenerationConfig(eos_token_id=[2, 7], max_new_tokens=9)
    chat.save_pretrained(tmp_path / "chat")
    file = tmp_path / "chat/generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"top_k": 7}))  # without sampling, as many have it
    alone().load_raw(tmp_path / "chat", model := tiny_llama(1))
    alone().save_pretrained(tmp_path / "copy", model)
    assert from_pretrained(tmp_path / "copy").generation_config == from_pretrained(tmp_path / "chat").generation_config

    chat.save_pretrained(tmp_path / "chat")
    fabric, model = alone(), tiny_llama(1)
    model.generation_config.max_new_tokens = 5
    fabric.load_raw(tmp_path / "chat", adapted := fabric.setup(peft.get_peft_model(model, lora())))
    fabric.save_pretrained(tmp_path / "tuned", adapted.module.merge_and_unload())
    settings = from_pretrained(tmp_path / "tuned").generation_config
    assert (settings.eos_token_id, settings.max_new_tokens) == ([2, 7], 5)

    model.generation_config.num_return_sequences = 3  # which transformers refuses to save without sampling
    with pytest.raises(CheckpointError, match="(?s)num_return_sequences.*tuned.refused"):
        fabric.save_pretrained(tmp_path / "tuned", model)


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


def _export_adapter(fabric, name, tmp_path):
    config = ADAPTERS[name]
    ours, theirs = tmp_path / name, tmp_path / f"{name} by rank {fabric.global_rank}"
    fabric.save_pretrained(ours, fabric.setup(_trained(config())), max_shard_size=100)
    _trained(config()).save_pretrained(theirs)
    assert tree_of(ours) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_same(*(safetensors.load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
    assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)
    assert_same(logits(peft.PeftModel.from_pretrained(_base(), ours)), logits(_trained(config())))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Position ids", "error:The adapter leaves")
@cases(list(ADAPTERS))
@jobs(["single", "fsdp3"])
def test_an_adapter_is_the_one_that_peft_writes(job, case, tmp_path):
    case.run(job, _export_adapter, tmp_path)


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
    model, loaded = _base(), _base()
    model.add_adapter(lora(init_lora_weights=False))
    nn.init.constant_(model.model.norm.weight.requires_grad_(True), 2.0)
    alone().save_pretrained(tmp_path, model)
    assert_same(logits(peft.PeftModel.from_pretrained(_base(), tmp_path)), logits(model))
    loaded.load_adapter(str(tmp_path))
    assert_same(logits(loaded), logits(model))
    loaded = _base()
    loaded.add_adapter(lora())
    alone().load_raw(tmp_path, loaded)
    assert_same(logits(loaded), logits(model))


@on_ranks(["single", "fsdp2"])
def test_the_adapter_of_compiled_and_checkpointed_blocks(fabric, tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(model):
        blocks = model.get_base_model().model.layers
        blocks[0], blocks[1] = torch.compile(blocks[0], backend="eager"), checkpoint_wrapper(blocks[1])
        return fabric.setup(model)

    config = partial(lora, modules_to_save=["input_layernorm"])
    fabric.save_pretrained(tmp_path, wrapped(_trained(config())))
    assert_same(logits(peft.PeftModel.from_pretrained(_base(), tmp_path)), logits(_trained(config())))
    fabric.load_raw(tmp_path, loaded := wrapped(peft.get_peft_model(_base(), config())))
    assert_same(fabric.broadcast(fabric.full_state_dict(loaded)), weights(_trained(config())))


@pytest.mark.filterwarnings("ignore:Position ids")
@on_ranks(["single", "fsdp2"])
def test_a_base_weight_that_was_trained_is_part_of_the_adapters_file(fabric, tmp_path):
    for name in ("lora", "prompt"):
        model = _trained(ADAPTERS[name]())
        norm = model.get_base_model().model.norm.requires_grad_(True)
        nn.init.constant_(norm.weight, 2.0)
        expected, model = logits(model), fabric.setup(model)
        adapters = [parameter for key, parameter in model.named_parameters() if "default" in key]
        optimizer = fabric.setup_optimizers(torch.optim.SGD(adapters))
        fabric.save_pretrained(tmp_path / "untrained", model)  # it requires grad, but nothing steps it
        assert not any("norm" in key for key in safetensors.load_file(tmp_path / "untrained/adapter_model.safetensors"))
        optimizer.add_param_group({"params": list(norm.parameters())})
        fabric.save_pretrained(tmp_path / name, model)
        assert_same(logits(peft.PeftModel.from_pretrained(_base(), tmp_path / name)), expected)


def test_an_adapter_brings_the_running_statistics_of_its_base(tmp_path):
    def base():
        with seeded(0):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    model, inputs = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["0"])), torch.randn(8, 4)
    model(inputs + 5)
    alone().save_pretrained(tmp_path, model)
    assert_same(peft.PeftModel.from_pretrained(base(), tmp_path).eval()(inputs), model.eval()(inputs))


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


def _diffusers_lora(fabric, folder):
    import diffusers

    def build():
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
        sizes = {"block_out_channels": [8], "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
        with seeded(0):
            return diffusers.UNet2DConditionModel(sample_size=8, layers_per_block=1, **blocks, **sizes)

    unet, config = build(), peft.LoraConfig(r=2, lora_alpha=8, target_modules=["to_q", "to_v"], init_lora_weights=False)
    with seeded(1):
        unet.add_adapter(config)
        inputs = torch.randn(1, 4, 8, 8), 5, torch.randn(1, 2, 8)
    expected = unet(*inputs).sample
    fabric.save_pretrained(folder, fabric.setup(unet))
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        unet=build(), scheduler=scheduler, requires_safety_checker=False, **absent
    )
    pipeline.load_lora_weights(folder)
    assert_same(pipeline.unet(*inputs).sample, expected)
    assert_same(peft.PeftModel.from_pretrained(build(), folder)(*inputs).sample, expected)


@pytest.mark.slow
def test_a_diffusers_pipeline_loads_a_lora_with_its_alpha(tmp_path):
    assert pytest.importorskip("diffusers").StableDiffusionPipeline  # imported before the ranks are forked
    Job(FSDPStrategy, 2).run(_diffusers_lora, tmp_path)


@pytest.mark.slow
def test_quantized_weights_that_from_pretrained_could_not_load_are_refused(tmp_path):
    bitsandbytes, quantization = pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao.quantization")
    model, folder = tiny_llama(), tmp_path / "a"
    model.model.layers[0].mlp.up_proj = bitsandbytes.nn.Linear4bit(16, 20, bias=False).to("cpu")
    with pytest.raises(UsageError, match="up_proj.weight' is quantized, but the model's configuration does not say"):
        alone().save_pretrained(folder, model)
    with pytest.raises(ValueError, match="would round the scales"):
        alone().save_pretrained(folder, model.model.layers[0].mlp.up_proj, dtype=torch.bfloat16)
    model = tiny_llama()
    quantization.quantize_(model.model.layers, quantization.Int8WeightOnlyConfig())
    with pytest.raises(UsageError, match="q_proj.weight' is a .*Tensor, which a safetensors file cannot hold"):
        alone().save_pretrained(folder, model)
    assert tree_of(tmp_path) == ["a.refused"]
