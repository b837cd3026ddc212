"""A model that is built empty is the model that its constructor builds."""

import copy
import io
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from fabric._core import torch_private
from fabric._parallel import cpu_generator, deferred
from fabric._parallel.deferred import deferred_parameters
from fabric.errors import ConfigError, UsageError
from fabric.strategies import ModelParallelStrategy
from tests_fabric.helpers import constructors
from tests_fabric.helpers.harness import Block, Job, TinyLM, assert_same, on_ranks, weights, whole


def built(build, context, seed=0):
    torch.manual_seed(seed)
    with context:
        return build()


def eager(build):
    return built(build, torch.device("cpu"))


class PeakMemory(torch_private.TorchDispatchMode):
    """The most bytes that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.drawn = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_cpu:
            self.storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
            if torch.Tag.nondeterministic_seeded in func.tags:
                self.drawn += result.numel()
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_the_generator_skips_what_a_fill_would_draw(dtype):
    drawn, skipped = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for size in (32, 47, 545, 624, 59_999, 624 * 100, 2**19 - 1, 624 * 1000):
        for fill in (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default):
            tensor = fill(torch.empty(size, dtype=dtype), generator=drawn)
            cpu_generator.skip(skipped, cpu_generator.count_draws(fill, tensor))
            assert torch.equal(skipped.get_state(), drawn.get_state())


@pytest.mark.parametrize("build", [*constructors.RECORDABLE, constructors.Unrecordable])
def test_the_values_and_the_random_state_are_the_constructors(build):
    expected, state = eager(build), torch.get_rng_state()
    model = built(build, deferred_parameters())
    assert torch.equal(torch.get_rng_state(), state)
    assert {deferred.is_deferred(parameter) for parameter in model.parameters()} == {build in constructors.RECORDABLE}
    assert all(type(buffer) is torch.Tensor for buffer in model.buffers())
    for name, value in model.state_dict().items():
        assert torch.equal(value, expected.state_dict()[name]), name
    assert torch.equal(torch.get_rng_state(), state)


def test_building_holds_a_few_tensors_and_draws_only_what_it_looks_at():
    def layer():
        linear = nn.Linear(200, 200)
        nn.init.normal_(linear.weight, std=0.02)
        return linear

    def looks():
        linear = layer()
        nn.init.orthogonal_(linear.weight)
        linear.weight.data /= linear.weight.std()
        linear.other = nn.Parameter(torch.randn(200, 200) * 0.1)
        return linear

    with PeakMemory() as plain, deferred_parameters():
        nn.Sequential(*[copy.deepcopy(layer()).double() for _ in range(20)])
    with PeakMemory() as looking, deferred_parameters():
        nn.Sequential(*[looks() for _ in range(20)])
    assert plain.drawn < 1000 and plain.peak <= 4 * 200 * 200 * 4
    assert looking.peak <= 8 * 200 * 200 * 4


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
    model.taken.weight.data = model.blocks[1].up.weight.data[8:].clone()
    model.register_buffer("start", model.embed.weight.detach().clone())
    return model.bfloat16().float()


def test_a_deferred_model_can_be_used_before_set_up():
    expected, model, file = eager(TinyLM), built(TinyLM, deferred_parameters()), io.BytesIO()
    assert all(parameter.is_meta and isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    assert_same(model(torch.arange(5)), expected(torch.arange(5)))
    assert model.frozen.bias.tolist() == model.frozen.bias.numpy().tolist() == expected.frozen.bias.tolist()
    torch.save(model.state_dict(), file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), expected.state_dict())
    plain = nn.Parameter(torch.zeros(1))
    plain.data = model.embed.weight.data
    plain.data.mul_(2)
    assert torch.equal(plain, 2 * expected.embed.weight) and torch.equal(plain, model.embed.weight)
    assert model.frozen.weight.data_ptr() == model.frozen.weight.data.untyped_storage().data_ptr() != 0
    assert "size=(11, 8)" in repr(model.embed.weight)


@on_ranks(["fsdp1", "fsdp3", "tp2x2-fsdp"])
def test_set_up_gives_rank_zeros_eager_values_on_any_ranks(fabric):
    def everything():
        return nn.Sequential(*(build() for build in [*constructors.RECORDABLE, TinyLM]))

    expected = eager(everything)
    model = fabric.setup(built(everything, fabric.init_module(empty_init=True), seed=fabric.global_rank))
    assert_same(weights(model), expected.state_dict())
    assert model[0].head.weight is model[0].embed.weight

    expected = changed_afterwards(eager(TinyLM))
    model = changed_afterwards(built(TinyLM, fabric.init_module(empty_init=True), seed=fabric.global_rank))
    assert_same(weights(fabric.setup(model)), expected.state_dict())


@on_ranks(["fsdp3", "tp2x2-fsdp"])
def test_a_rank_draws_only_its_own_rows_of_a_random_weight(fabric):
    def build():
        model = nn.Sequential(
            Block(400), nn.Linear(401, 16, dtype=torch.float64), nn.Linear(8, 400, dtype=torch.bfloat16)
        )
        nn.init.normal_(model[0].up.weight, 1, 0.02)
        nn.init.normal_(model[2].weight)
        return model.float()

    model = built(build, fabric.init_module(empty_init=True), seed=fabric.global_rank)
    with PeakMemory() as seen:
        model = fabric.setup(model)
    assert seen.drawn < 0.51 * sum(parameter.numel() for parameter in model.parameters())
    assert_same(weights(model), eager(build).state_dict())


@on_ranks(["fsdp2"])
def test_small_tensors_that_are_replayed_share_their_collectives(fabric):
    def collectives(layers):
        model = built(lambda: nn.Sequential(*[nn.LayerNorm(8) for _ in range(layers)]), fabric.init_module(True))
        comm = type(fabric.strategy.comm)
        with mock.patch.object(
            comm, "broadcast_coalesced", autospec=True, side_effect=comm.broadcast_coalesced
        ) as sent:
            fabric.setup(model)
        return sent.call_count

    assert collectives(2) == collectives(9)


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
        torch.save({"2.gain": torch.full((6,), 5.0)}, tmp_path / "gain.pt")
    fabric.load_raw(tmp_path / "gain.pt", model, strict=False)
    found = weights(fabric.setup(model))
    constants = {"0.layer.weight": 2, "0.gain": 3, "1.weight": 4, "2.layer.weight": 2, "2.gain": 5}
    for name, values in found.items():
        assert values.dtype == torch.bfloat16
        assert (values == constants[name]).all() if name in constants else 0 < values.abs().max() <= 0.5

    with fabric.init_module(empty_init=True):
        model = Block(6)
        model.never, model.partly = nn.Parameter(torch.empty(6)), nn.Parameter(torch.empty(6, 2))
        model.partly.data[:, 0] = 1
    with pytest.raises(UsageError, match="^'never', 'partly' was built empty, and was neither initialised nor loaded"):
        fabric.setup(model)(torch.ones(6))


@on_ranks(["fsdp2"])
def test_a_layer_built_on_the_device_takes_no_memory_there(fabric):
    def build(device="cpu"):
        model = nn.Linear(8, 8, device=device)
        model.unsharded = nn.Parameter(torch.tensor(2.5, device=device))
        return model

    expected, model = eager(build), built(partial(build, fabric.device), fabric.init_module(empty_init=True))
    assert model.weight.is_meta
    assert_same(weights(fabric.setup(model)), expected.state_dict())


def _rearranging(model, mesh):
    if not hasattr(model, "has_failed"):
        model.has_failed = True
        nn.init.zeros_(model.up.bias)
        return model
    model.up = nn.Sequential(model.up)
    model.down = nn.Linear(12, 7, device="meta")
    return model


def _rearranged(fabric):
    expected = eager(partial(Block, 6))
    model = built(partial(Block, 6), fabric.init_module(empty_init=True))
    with pytest.raises(ConfigError, match="changed 'up.bias' in place, which has no effect"):
        fabric.setup(model)
    model = fabric.setup(model)
    assert_same(whole(model.up[0].weight), expected.up.weight)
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
    assert_same(initialised(model), initialised(eager(TinyLM)))
