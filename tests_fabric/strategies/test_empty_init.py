"""A model that is built empty is the model that its constructor builds."""

import copy
import gc
import io
import weakref
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from fabric import Fabric
from fabric._core.tensors import torch_private
from fabric._parallel import dtensor_handlers
from fabric._parallel.placement import is_deferred
from fabric._parallel.randomness import cpu_shards
from fabric._setup import replay
from fabric._setup.deferred import deferring
from fabric.errors import ConfigError, UsageError
from fabric.strategies import ModelParallelStrategy
from tests_fabric.helpers import constructors
from tests_fabric.helpers.constructors import assert_initialised_like, values_of
from tests_fabric.helpers.harness import Block, Job, TinyLM, assert_same, on_ranks, weights, whole


def built(build, context, seed=0):
    torch.manual_seed(seed)
    with context:
        return build()


def eager(build):
    return built(build, torch.device("cpu"))


WITH_MEMORY = {
    constructors.Initializers: {"layers.3.weight"},  # `eye_` writes with `out=`
    constructors.Computed: {"decay"},  # made from a vector
    constructors.Copied: {
        "normed.parametrizations.weight.original0",  # a column of norms
        "old_normed.weight_g",
        "spectral.parametrizations.weight.original",  # read thirty times
    },
    constructors.Unrecordable: {"through_numpy.weight", "large.weight"},
}


@pytest.mark.parametrize("build", [*constructors.RECORDABLE, constructors.Unrecordable])
def test_the_values_are_those_that_the_constructor_asks_for(build):
    model = built(build, deferring())
    state, found = torch.get_rng_state(), values_of(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert_initialised_like(found, build)
    assert_same(values_of(built(build, deferring())), found)
    matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() > 1}
    has_memory = {name for name, matrix in matrices.items() if not is_deferred(matrix) or matrix.record.memory}
    assert has_memory == WITH_MEMORY.get(build, set())


def test_values_that_depend_on_each_other_do_so_exactly():
    found = values_of(built(constructors.Initializers, deferring()))
    assert found["layers.0.weight"].abs().max() <= 0.6 and found["layers.1.weight"].min() >= 1
    torch.testing.assert_close(found["layers.2.weight"] @ found["layers.2.weight"].T, 4 * torch.eye(13))
    found = values_of(built(constructors.InPlace, deferring()))
    torch.testing.assert_close(found["qkv.weight"][:5, 1:].norm(dim=1), torch.ones(5), atol=0.2, rtol=0)
    found = values_of(model := built(constructors.Computed, deferring()))
    assert torch.equal(found["transposed"].T, found["step.weight"]) and torch.equal(
        found["start"], found["step.weight"]
    )
    assert model.spread == found["scaled"].std().item()
    found = values_of(built(constructors.Copied, deferring()))
    assert torch.equal(found["encoder.layers.0.linear1.weight"], 3 * found["target.weight"])
    assert torch.equal(found["rounded.weight"], found["rounded.weight"].bfloat16().float())


def test_building_computes_nothing():
    def layer():
        linear = nn.Linear(2**16, 2**16)
        nn.init.normal_(linear.weight, std=0.02)
        linear.weight.data[0] /= 4
        linear.scaled = nn.Parameter(torch.randn(2**16, 2**16).tril() * 0.1)
        linear.adapter = nn.Parameter(linear.weight.new_zeros(4, 2**16))
        return linear

    with mock.patch.object(replay, "replay", side_effect=AssertionError), deferring():
        model = nn.Sequential(*[copy.deepcopy(layer()).double() for _ in range(3)])
    assert all(is_deferred(parameter) and not parameter.is_meta for parameter in model.parameters())


def test_no_two_blocks_of_random_weights_are_alike():
    with deferring():
        first, second = torch.empty(2**11, 2**9).normal_(), torch.empty(2**11, 2**9).normal_()
    rows = torch.cat([first.compute(), second.compute()])
    assert len(rows[:, :4].unique(dim=0)) == len(rows) and abs(rows.std() - 1) < 0.01


class OwnKind(nn.Parameter):
    """As bitsandbytes makes its parameters."""

    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data)


class NoDecay(nn.Parameter):
    """A mark by which a script sorts its parameters into groups."""


@pytest.mark.parametrize(
    "build",
    [
        lambda: OwnKind(torch.empty(2, 2)),
        lambda: NoDecay(torch.randn(2, 2)),
        lambda: setattr(torch.ones(2), "data", torch.randn(2, 2)),
        lambda: nn.LazyLinear(3)(torch.ones(2)),
        lambda: torch.empty(2, 2).resize_(9),
    ],
)
def test_what_cannot_be_recorded_is_refused(build):
    with pytest.raises(ConfigError, match="Pass empty_init=False"), deferring():
        build()
    assert not torch_private.dispatch_modes()


def changed_afterwards(model):
    """What scripts do between building a model and setting it up."""
    nn.init.trunc_normal_(model.embed.weight, std=0.1, a=-0.1, b=0.1)
    nn.init.orthogonal_(model.frozen.weight)
    model.frozen.bias.data = torch.arange(8.0)
    model.blocks[1] = copy.deepcopy(model.blocks[0])
    model.blocks[0].up.weight.data[2:5].mul_(2)
    model.blocks[0].down.load_state_dict({"weight": torch.ones(8, 16), "bias": model.blocks[1].down.bias})
    model.extra = nn.Linear(3, 5, device=model.embed.weight.device)
    model.taken = nn.Linear(8, 8)
    model.taken.weight = nn.Parameter(model.blocks[1].up.weight.data[8:].clone())
    model.register_buffer("start", model.embed.weight.detach().clone())
    return model.bfloat16().float()


def test_a_deferred_model_can_be_used_before_set_up():
    expected, model, file = eager(TinyLM), built(TinyLM, deferring()), io.BytesIO()
    torch.save(model.state_dict(), file)
    expected.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(model(torch.arange(5)), expected(torch.arange(5)))
    assert model.frozen.bias.tolist() == model.frozen.bias.numpy().tolist() == expected.frozen.bias.tolist()
    assert model.frozen.weight.data_ptr() == model.frozen.weight.data.untyped_storage().data_ptr() != 0
    assert "size=(11, 8)" in repr(model.embed.weight)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        expected.embed.weight.data = model.embed.weight.data

    for either in (expected, model):
        optimizer = torch.optim.SGD(either.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            either(torch.arange(5)).square().mean().backward()
            optimizer.step()
    assert_same(values_of(model), expected.state_dict())


def _everything():
    large = nn.Sequential(Block(400), nn.Linear(401, 16, dtype=torch.float64), nn.Linear(8, 400, dtype=torch.bfloat16))
    return nn.Sequential(*(build() for build in [*constructors.RECORDABLE, TinyLM]), large.float())


@on_ranks(["fsdp1", "fsdp3", "tp2x2-fsdp"])
def test_set_up_gives_rank_zeros_values_on_any_ranks(fabric):
    for build in (_everything, constructors.Unrecordable):
        expected = values_of(built(build, deferring()))
        model = fabric.setup(built(build, fabric.init_module(empty_init=True), seed=fabric.global_rank))
        assert_same(weights(model), expected)
        assert not any(map(is_deferred, model.buffers()))

    expected = values_of(changed_afterwards(built(TinyLM, deferring())))
    model = changed_afterwards(built(TinyLM, fabric.init_module(empty_init=True), seed=fabric.global_rank))
    model = fabric.setup(model)
    assert_same(weights(model), expected)
    assert model.head.weight is model.embed.weight


@on_ranks(["fsdp3"])
def test_a_rank_draws_only_its_own_rows_and_receives_none(fabric):
    def build():
        model = nn.Sequential(nn.Linear(2**9, 9 * 2**9), nn.LayerNorm(8))
        nn.init.normal_(model[0].weight, 1, 0.02)
        return model.double()

    model = built(build, fabric.init_module(empty_init=True), seed=fabric.global_rank)
    drawn, normal_ = [], torch.Tensor.normal_

    def counted(tensor, *args, **kwargs):
        drawn.append(tensor.numel())
        return normal_(tensor, *args, **kwargs)

    with mock.patch.object(torch.Tensor, "normal_", counted), mock.patch.object(replay, "replay", None):
        model = fabric.setup(model)
        model.state_dict()  # the first use
    assert sum(drawn) == model[0].weight.numel() / 3
    assert_same(weights(model), values_of(built(build, deferring())))


@pytest.mark.slow
@pytest.mark.parametrize("init", [True, "pissa", "olora"])
@pytest.mark.parametrize("inside", [True, False])
def test_peft_initialises_an_adapter_on_an_empty_base(inside, init):
    peft, hf = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}

    def base():
        torch.manual_seed(0)
        return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, pad_token_id=0, **sizes))

    model = built(base, deferring())
    with deferring() if inside else nullcontext():
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=init))
    model, tokens = Fabric(accelerator="cpu").setup(model), torch.arange(8)[None]
    torch.testing.assert_close(model(tokens).logits, constructors.as_if_built_empty(base)(tokens).logits)
    assert all(weight.std() > 0.01 for name, weight in model.named_parameters() if "lora_A" in name)


@on_ranks(["fsdp2"])
def test_an_optimizer_that_makes_its_state_at_once(fabric):
    model = built(partial(Block, 6), fabric.init_module(empty_init=True))
    model, optimizer = fabric.setup(model, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=2))
    assert all(whole(state["sum"]).eq(2).all() for state in optimizer.state.values())
    assert not any(is_deferred(state["sum"].to_local()) for state in optimizer.state.values())
    with pytest.raises(UsageError, match="after the block"), fabric.init_module(empty_init=True):
        fabric.setup(Block(6))


class ResetOnly(nn.Module):
    """As a model that was written for the meta device: its constructor does not run its `reset_parameters`."""

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 6), nn.Parameter(torch.empty(6))

    def reset_parameters(self):
        self.layer.weight.data.fill_(2)
        nn.init.constant_(self.gain, 3)


@on_ranks(["fsdp3"], precision="bf16-true")
def test_the_users_own_initializers_run_and_what_has_no_values_is_named(fabric, tmp_path):
    torch.manual_seed(0)
    with fabric.init_module(empty_init=True):
        model = nn.Sequential(ResetOnly(), nn.Linear(4, 6), ResetOnly(), nn.utils.skip_init(nn.Linear, 4, 6))
    model[1].reset_parameters = lambda: nn.init.constant_(model[1].weight, 4)
    if fabric.is_global_zero:
        torch.save({"2.layer.weight": torch.full((6, 4), 5.0)}, tmp_path / "gain.pt")
    fabric.load_raw(tmp_path / "gain.pt", model, strict=False)
    found = weights(fabric.setup(model))
    constants = {"0.layer.weight": 2, "0.gain": 3, "1.weight": 4, "2.layer.weight": 5, "2.gain": 3}
    for name, values in found.items():
        assert values.dtype == torch.bfloat16
        assert (values == constants[name]).all() if name in constants else 0 < values.abs().max() <= 0.5

    with fabric.init_module(empty_init=True):
        model = Block(6)
        model.never, model.partly = nn.Parameter(torch.empty(6)), nn.Parameter(torch.empty(6, 2))
        model.partly.data[:, 0] = 1
    with pytest.raises(UsageError, match="^'never', 'partly' was built empty, and was neither initialised nor loaded"):
        fabric.setup(model)(torch.ones(6))


class Placeholders(nn.Module):
    """Its constructor gives everything values, and its `reset_parameters` gives others."""

    def __init__(self, resets=False):
        super().__init__()
        self.layer, self.table = nn.Linear(4, 6), nn.Parameter(torch.zeros(3, 4))
        self.gain = nn.Parameter(torch.zeros(6))
        if resets:
            self.reset_parameters()
            self.table.data.mul_(2)

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.constant_(parameter, 3)


@on_ranks(["fsdp2"])
def test_a_reset_that_no_constructor_has_called_runs_unless_one_initialises_the_weights(fabric):
    with fabric.init_module(empty_init=True):
        model = nn.Sequential(copy.deepcopy(Placeholders()).bfloat16().float(), Placeholders(True), Placeholders())
        nn.init.constant_(model[2].layer.weight, 5)
    found = weights(fabric.setup(model))
    assert all(values.eq(3).all() for name, values in found.items() if name.startswith("0."))
    assert found["1.table"].eq(6).all() and found["2.layer.weight"].eq(5).all() and not found["2.table"].any()


def test_reset_parameters_reaches_its_own_vectors_and_spares_a_part_that_has_values():
    with deferring():
        model = ResetOnly()
        model.norm = nn.Module()
        model.norm.weight = nn.Parameter(torch.ones(3))
    model.norm.reset_parameters = lambda: nn.init.constant_(model.norm.weight, 7)
    model.layer = nn.Linear(4, 6)
    pretrained = model.layer.weight.detach().clone()
    found = weights(Fabric(accelerator="cpu").setup(model))
    assert found["gain"].eq(3).all() and found["norm.weight"].eq(7).all()
    assert torch.equal(found["layer.weight"], pretrained)


@on_ranks(["fsdp2"])
def test_a_layer_built_on_the_device_takes_no_memory_there(fabric):
    def build(device="cpu"):
        model = nn.Linear(8, 8, device=device)
        model.unsharded = nn.Parameter(torch.tensor(2.5, device=device))
        return model

    model = built(partial(build, fabric.device), fabric.init_module(empty_init=True))
    assert is_deferred(model.weight) and model.weight.device == fabric.device
    assert_same(weights(fabric.setup(model)), values_of(built(build, deferring())))
    moved = built(TinyLM, fabric.init_module(empty_init=True)).to(fabric.device)
    assert is_deferred(moved.head.weight) and moved.head.weight is moved.embed.weight
    assert moved(torch.arange(5, device=fabric.device)).device == fabric.device


def _rearranging(model, mesh):
    if not hasattr(model, "has_failed"):
        model.has_failed = True
        nn.init.zeros_(model.up.bias)
        return model
    model.up = nn.Sequential(model.up)
    model.down = nn.Linear(12, 7, device="meta")
    return model


def _rearranged(fabric):
    expected = values_of(built(partial(Block, 6), deferring()))
    model = built(partial(Block, 6), fabric.init_module(empty_init=True))
    with pytest.raises(ConfigError, match="changed 'up.bias' in place, which has no effect"):
        fabric.setup(model)
    model = fabric.setup(model)
    assert_same(whole(model.up[0].weight), expected["up.weight"])
    with pytest.raises(UsageError, match="^'down.weight', 'down.bias' "):
        model(torch.ones(6))


def test_values_follow_a_layer_that_is_moved_and_one_that_is_replaced_is_named():
    Job(partial(ModelParallelStrategy, _rearranging), 2).run(_rearranged)


@pytest.mark.skipif("config.getoption('--on-gpus')", reason="on a GPU, torch gives each shard its own numbers")
@on_ranks(["fsdp3", "tp2x2-fsdp"])
def test_initialising_after_set_up_gives_the_values_of_one_process(fabric):
    def initialised(model):
        torch.manual_seed(1)
        with torch.no_grad():
            nn.init.normal_(model.embed.weight, std=0.02)
            model.blocks[0].up.reset_parameters()
            model.blocks[0].down.weight.data.uniform_(-1, 1)
            model.blocks[1].up.weight.copy_(torch.randn_like(model.blocks[1].up.weight))
            nn.init.trunc_normal_(model.blocks[1].down.weight, a=-1, b=1)
        return weights(model)

    model = fabric.setup(built(TinyLM, fabric.init_module(empty_init=True)))
    plain = eager(TinyLM)
    plain.load_state_dict(weights(model))
    assert_same(initialised(model), initialised(plain))


@pytest.mark.skipif("config.getoption('--on-gpus')", reason="only shards on the CPU need the handlers")
@on_ranks(["fsdp2"])
def test_dtensor_has_its_own_handlers_back_once_the_model_is_freed(fabric):
    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(distribute_tensor(model.weight.data, init_device_mesh("cpu", (2,)), [Shard(0)]))
    with mock.patch.object(dtensor_handlers, "_models", defaultdict(weakref.WeakSet)):
        cpu_shards.serve(model)
        assert torch.ops.aten.normal_.default in torch_private.dtensor_handlers()
        del model
        gc.collect()
    assert torch.ops.aten.normal_.default not in torch_private.dtensor_handlers()
