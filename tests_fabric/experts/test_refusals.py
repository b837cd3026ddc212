"""What the expert axis cannot do is an error that says what to change."""

from functools import partial

import pytest
import torch
from torch import nn

from fabric.errors import ConfigError, UsageError
from tests_fabric.experts.models import Experts, by_hand, expert_job, gpt_oss, mixtral, qwen, with_lora
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.gpt import gpt, trained
from tests_fabric.helpers.harness import assert_close


def _changed(change):
    model = by_hand()
    change(model.blocks[1].down.experts)
    return model


def _naming(expert_modules):
    model = by_hand()
    model.expert_modules = expert_modules
    return model


def _add_shared_parameter(experts):
    experts.register_parameter("scale", nn.Parameter(torch.ones(24)))


UNFIT = {
    "no experts": (gpt, r"expert=2 finds no experts in this GPT.*expert_modules = \[\]"),
    "pattern that matches nothing": (partial(_naming, "*.expert"), r"'\*.expert' of expert_modules matches no module"),
    "pattern that matches a router": (
        partial(_naming, "*.router"),
        "'blocks.0.down.router', a Linear, lacks `num_experts`",
    ),
    "three experts": (partial(mixtral, 3), "expert=2 does not divide the 3 experts of 'model.layers.0.mlp.experts'"),
    "shared parameter": (partial(_changed, _add_shared_parameter), r"scale' has shape \[24\], for 4"),
    "buffer for each expert": (
        partial(_changed, lambda experts: experts.register_buffer("counts", torch.zeros(4))),
        "counts' has an entry for each expert",
    ),
    "another forward": (
        partial(_changed, lambda experts: setattr(experts, "forward", lambda x: x)),
        "does not take three arguments",
    ),
    "two dtypes": (
        partial(_changed, lambda experts: setattr(experts.up, "data", experts.up.double())),
        "Give them one dtype",
    ),
    "adapter of an odd width": (lambda: with_lora(qwen(hidden_size=25)), "25 output features"),
}


def _refused_at_setup(build, message, fabric):
    model = build()
    with pytest.raises(ConfigError, match=message):
        fabric.setup(model)


def _declared_dense(fabric):
    dense = gpt()
    dense.expert_modules = []
    assert fabric.setup(dense).embed.weight.to_local().shape == (12, 24)


@cases(
    {name: partial(_refused_at_setup, *unfit) for name, unfit in UNFIT.items()}
    | {"unless declared dense": _declared_dense}
)
def test_models_that_do_not_fit(case):
    case.run(expert_job("shard=2,expert=2"))


def _under_tensor(fabric):
    with pytest.raises(ConfigError, match="tensor=2 does not divide the 3 experts.*Give `expert` a size"):
        fabric.setup(mixtral(3))
    assert fabric.setup(mixtral()).model.layers[0].mlp.experts.down_proj.to_local().shape == (2, 24, 16)
    whole = mixtral()
    whole.tensor_plan = {}
    assert type(fabric.setup(whole).model.layers[0].mlp.experts.down_proj) is nn.Parameter


def test_tensor_alone_divides_the_experts_or_says_why_not():
    expert_job("tensor=2").run(_under_tensor)


def test_context_refuses_the_attention_of_gpt_oss():
    with pytest.raises(UsageError, match="never called scaled_dot_product_attention"):
        expert_job("context=2,expert=2").run(trained, gpt_oss())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts(4, 8)

    def forward(self, *arguments):
        return self.experts(*arguments)


def _wrong_calls(fabric, plain):
    tokens, indices, weights = torch.ones(3, 8), torch.tensor([[0], [3], [1]]), torch.ones(3, 1)
    expected = plain(tokens, indices, weights)
    model = fabric.setup(plain)
    own = slice(3 * fabric.global_rank)  # rank 0 has no token to send
    assert_close(model(tokens[own], indices[own], weights[own]), expected[own])
    with pytest.raises(UsageError, match=r"was called with torch.float32 \[3, 8\], torch.float32 \[3, 1\], torch.int"):
        model(tokens, weights, indices)
    with pytest.raises(UsageError, match="chosen 1 expert.s. outside 0 to 3"):
        model(tokens, indices + 1, weights)


def test_wrong_arguments_of_the_experts():
    expert_job("shard=2,expert=2", expert_modules="experts").run(_wrong_calls, Layer())
