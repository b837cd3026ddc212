"""Tiny mixtures of experts, four of transformers' and one written by hand, and their comparison with one process."""

import copy
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from fabric._core.config.mesh_sizes import parse_sizes
from tests_fabric.helpers.gpt import GPT, PLAN, VOCABULARY, mesh_job, trained, trained_plainly
from tests_fabric.helpers.harness import assert_close, seeded
from tests_fabric.helpers.hugging_face import peft, transformers


class Experts(nn.Module):
    """Computes every expert for every token, which is slow, but never waits for the device."""

    def __init__(self, num_experts, width, dropout=0.0):
        super().__init__()
        self.num_experts, self.drop = num_experts, nn.Dropout(dropout)
        self.up = nn.Parameter(torch.randn(num_experts, width, 16) / 5)
        self.down = nn.Parameter(torch.randn(num_experts, 16, width) / 5)

    def forward(self, tokens, indices, weights):
        hidden = self.drop(F.gelu(torch.einsum("tw,ewh->teh", tokens, self.up)))
        shares = weights.new_zeros(len(tokens), self.num_experts).scatter_add(1, indices, weights)
        return torch.einsum("teh,ehw,te->tw", hidden, self.down, shares)


class Mixture(nn.Module):
    def __init__(self, num_experts, width, used, dropout):
        """The router chooses among the first `used` experts."""
        super().__init__()
        self.router, self.experts = nn.Linear(width, used or num_experts), Experts(num_experts, width, dropout)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, indices = self.router(tokens).softmax(-1).topk(2)
        return self.experts(tokens, weights=weights, indices=indices).view_as(x)


def by_hand(experts=4, used=None, dropout=0.0):
    with seeded(0):
        model = GPT()
        for block in model.blocks:
            block.up, block.down = nn.Identity(), Mixture(experts, 24, used, dropout)
    model.tensor_plan = {pattern: style for pattern, style in PLAN.items() if "attention" in pattern}
    model.expert_modules = {Experts}
    return model


def _pretrained(model_class, experts=4, **options):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"num_local_experts": experts, "num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2}
    with seeded(0):
        return model_class(model_class.config_class(**sizes | options))


mixtral = partial(_pretrained, transformers.MixtralForCausalLM)
qwen = partial(_pretrained, transformers.Qwen3MoeForCausalLM, moe_intermediate_size=16, head_dim=8)
gpt_oss = partial(_pretrained, transformers.GptOssForCausalLM, head_dim=8, sliding_window=4)
deepseek = partial(
    _pretrained,
    transformers.DeepseekV3ForCausalLM,
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1},
    **{"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    num_key_value_heads=4,
)
MODELS = {"by hand": by_hand, "qwen": qwen, "mixtral": mixtral, "gpt-oss": gpt_oss, "deepseek": deepseek}


def with_lora(model, modules=("q_proj", "o_proj")):
    """Adapters on attention and on both of the experts' matrices. None starts as zeros, so all get gradients."""
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=list(modules), target_parameters=parameters, init_lora_weights=False)
    with seeded(1):
        return peft.get_peft_model(model, config)


def expert_job(text, **options):
    """A job on the mesh that the text names, to whose ranks `expert` adds none."""
    ranks = math.prod(size for name, size in parse_sizes(text).items() if name != "expert")
    return mesh_job(text, abs(ranks), **options)


def _train_each(fabric, models):
    return [trained(fabric, model) for model in models]


def assert_as_one_process(job, models):
    """Compares the weights, and the gradient norms, of two clipped steps with `backward(weight=...)`."""
    expected = [trained_plainly(copy.deepcopy(model)) for model in models]
    for result in job.run(_train_each, models):
        assert_close(result, expected, 5e-5)
