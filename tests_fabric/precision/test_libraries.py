"""A true precision gives a model of transformers or diffusers what `from_pretrained(dtype=...)` does."""

import pytest
import torch
from torch import nn

from fabric import Fabric
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.harness import JOBS, assert_same, seeded, whole
from tests_fabric.helpers.hugging_face import TOKENS, lora, peft, tiny_llama, transformers

_SIZES = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
MODELS = {
    # Rotary frequencies stay in fp32, and the scale of the embedding does not.
    "gemma": (transformers.GemmaForCausalLM, _SIZES | _HEADS | {"head_dim": 8}),
    # Its routers are listed for fp32 under any dtype.
    "glm": (transformers.Glm4MoeForCausalLM, _SIZES | _HEADS | _EXPERTS | {"head_dim": 8}),
    # `wo` is listed for fp32 under fp16 alone.
    "t5": (transformers.T5ForConditionalGeneration, {"vocab_size": 23, "d_model": 16, "d_ff": 16, "num_layers": 2}),
    # Its table of positions is in no checkpoint, and follows the weights.
    "xglm": (transformers.XGLMForCausalLM, {"vocab_size": 23, "d_model": 16, "ffn_dim": 16, "num_layers": 2}),
}


def _dtypes(model):
    return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _logits(model, device):
    tokens = TOKENS[0].to(device)
    options = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model.eval()(tokens, **options).logits.float()


def _as_from_pretrained(fabric, name, folder):
    dtype, (kind, _) = fabric.strategy.precision.dtype, MODELS[name]
    expected = kind.from_pretrained(folder / name, dtype=dtype).to(fabric.device)
    with fabric.init_module(empty_init=True):
        empty = kind(kind.config_class.from_pretrained(folder / name))
    fabric.load_raw(folder / name, empty)
    for model in (kind.from_pretrained(folder / name), kind.from_pretrained(folder / name, dtype=dtype), empty):
        model, _ = fabric.setup(model, torch.optim.SGD(model.parameters()))
        assert _dtypes(model) == _dtypes(expected)
        assert_same({key: whole(value).cpu() for key, value in model.state_dict().items()}, _on_cpu(expected))
        logits = _logits(model, fabric.device)
        assert_same(logits, _logits(expected, fabric.device))
        fabric.backward(logits.mean() / 1024)


def _on_cpu(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder in which each of MODELS is saved under its name."""
    folder = tmp_path_factory.mktemp("pretrained")
    for name, (kind, options) in MODELS.items():
        with seeded(0):
            model = kind(kind.config_class(**options))
            for key, value in model.state_dict().items():
                if key.endswith("e_score_correction_bias"):
                    value.normal_()
        model.save_pretrained(folder / name)
    return folder


@pytest.mark.slow
@cases(list(MODELS))
@pytest.mark.parametrize(("job", "precision"), [("single", "16-true"), ("single", "bf16-true"), ("fsdp3", "bf16-true")])
def test_a_model_of_transformers_is_cast_as_from_pretrained_casts_it(job, precision, case, pretrained):
    case.run(JOBS[job], _as_from_pretrained, pretrained, precision=precision)


def test_such_a_model_inside_peft_inside_a_module_of_the_users():
    model = nn.ModuleDict({"body": peft.get_peft_model(tiny_llama(), lora()), "head": nn.Linear(2, 2)})
    model = Fabric(accelerator="cpu", precision="bf16-true").setup(model)
    in_fp32 = {name.rpartition(".")[2] for name, dtype in _dtypes(model).items() if dtype != torch.bfloat16}
    assert in_fp32 == {"inv_freq", "original_inv_freq"}


def test_a_float_label_is_not_rounded_and_trains():
    config = transformers.BertConfig(**_SIZES, num_attention_heads=2, num_labels=1)
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    model = fabric.setup(transformers.BertForSequenceClassification(config))
    output = model(TOKENS[0], labels=torch.full((6,), 1987.0))
    assert abs(output.loss.sqrt() - 1987) < 0.5
    fabric.backward(output.loss)


def test_diffusers_keeps_its_listed_modules_and_its_time_steps(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    diffusers.UNet2DModel(sample_size=4, layers_per_block=1, **blocks).save_pretrained(tmp_path / "unet")
    fabric, sample, steps = Fabric(accelerator="cpu", precision="bf16-true"), torch.randn(2, 3, 4, 4), [997.0, 999.0]
    expected = diffusers.UNet2DModel.from_pretrained(tmp_path / "unet", torch_dtype=torch.bfloat16)
    model = fabric.setup(diffusers.UNet2DModel.from_pretrained(tmp_path / "unet"))
    found = model(sample, torch.tensor(steps)).sample
    assert_same(found, expected(sample.bfloat16(), torch.tensor(steps)).sample.float())

    kind, sizes = diffusers.WanTransformer3DModel, {"ffn_dim": 8, "text_dim": 8, "freq_dim": 8, "rope_max_seq_len": 8}
    kind(num_attention_heads=1, attention_head_dim=12, num_layers=1, **sizes).save_pretrained(tmp_path / "wan")
    expected = _dtypes(kind.from_pretrained(tmp_path / "wan", torch_dtype=torch.bfloat16))
    assert _dtypes(fabric.setup(kind.from_pretrained(tmp_path / "wan"))) == expected
    assert {torch.float32, torch.bfloat16} <= set(expected.values())
