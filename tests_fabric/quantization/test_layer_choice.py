"""Layers that `BitsandbytesPrecision` must leave alone, because their model would cast inputs to the packed dtype."""

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import ConfigError, UsageError
from fabric.plugins import BitsandbytesPrecision
from tests_fabric.helpers.hugging_face import lora, peft, tiny_llama, transformers
from tests_fabric.quantization.models import bnb

pytestmark = [
    pytest.mark.cpu_only("the simulator lacks bitsandbytes' kernels"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


def set_up(model):
    """The set-up model, and the names of its quantized layers."""
    model = Fabric(accelerator="cpu", plugins=BitsandbytesPrecision("nf4", torch.float32)).setup(model)
    return model, [name for name, layer in model.named_modules() if isinstance(layer, bnb.nn.Linear4bit)]


def test_the_layers_that_transformers_keeps_in_floating_point():
    config = transformers.T5Config(vocab_size=20, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(8)[None]
    expected = model(tokens).last_hidden_state
    model, quantized = set_up(model)
    assert {name.rpartition(".")[2] for name in quantized} == {"q", "k", "v", "o", "wi"}
    assert (model(tokens).last_hidden_state - expected).norm() < 0.25 * expected.norm()


def test_a_frozen_adapter():
    model = peft.get_peft_model(tiny_llama(), lora())
    model.add_adapter("reference", lora())
    _, quantized = set_up(model)
    assert len(quantized) == 14 and not any("lora_" in name for name in quantized)


def test_an_adapter_whose_base_has_no_linear_layer_is_refused():
    base = transformers.GPT2Model(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    with pytest.raises(ConfigError, match="can quantize no layer of PeftModel"):
        set_up(peft.get_peft_model(base, peft.LoraConfig(target_modules=["c_attn"])))


def test_any_other_such_layer_raises():
    class Casting(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype))

    model, _ = set_up(Casting(nn.Linear(64, 64)))
    with pytest.raises(UsageError, match="input of torch.uint8.*ignore_modules"):
        model(torch.ones(2, 64))
