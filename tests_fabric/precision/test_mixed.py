"""Mixed precision, against `torch.autocast` around an fp32 model in one process."""

import copy

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import UsageError
from tests_fabric.helpers.comparing import batches, mlp, mse, set_up
from tests_fabric.helpers.harness import assert_close, assert_same, on_ranks, seeded, weights, whole


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(1), nn.Linear(1, 1)

    def forward(self, values, seen):
        seen.append(values.tolist())
        return self.layer(self.norm(values[:, None]))


class Blocks(nn.Sequential):
    def forward(self, values, seen):
        return sum(block(values, seen) for block in self)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@on_ranks(["single", "fsdp2"])
def test_inputs_reach_every_block_as_they_are(fabric, precision):
    values, seen = [999.0, 1987.0, 70000.0], []
    output = fabric.setup(Blocks(Block(), Block()))(torch.tensor(values, device=fabric.device), seen)
    assert seen == [values, values] and output.dtype == torch.float32


def _in_bf16():
    """It has a tied weight, batch norm, and a frozen layer."""
    with seeded(0):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1, bias=False))
    model[2].weight = model[0].weight
    model[3].requires_grad_(False)
    return model.bfloat16()


@on_ranks(["single", "ddp2", "fsdp3"], precision="bf16-mixed")
def test_trainable_weights_become_fp32_and_frozen_ones_stay(fabric):
    for empty_init in (False, True):
        with fabric.init_module(empty_init=empty_init):
            model = _in_bf16()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
        before = weights(model)
        assert model[2].weight is model[0].weight
        assert (before["1.running_mean"].dtype, before["3.weight"].dtype) == (torch.float32, torch.bfloat16)
        ((inputs, targets),) = batches(fabric, 1)
        fabric.backward(mse(model(inputs), targets))
        optimizer.step()
        assert (weights(model)["0.weight"] != before["0.weight"]).all()


@on_ranks(["single", "fsdp2"], precision="bf16-mixed")
def test_a_load_before_set_up_does_not_round_what_is_trained(fabric, tmp_path):
    saved = mlp().state_dict()
    fabric.save(tmp_path / "weights", saved)
    for empty_init in (False, True):
        with fabric.init_module(empty_init=empty_init):
            model = mlp().bfloat16()
        fabric.load_raw(tmp_path / "weights", model)
        model[4].requires_grad_(False)
        expected = {name: value.bfloat16() if name.startswith("4.") else value for name, value in saved.items()}
        assert_same(weights(fabric.setup(model)), expected)


@on_ranks(["single", "fsdp2"], precision="bf16-mixed")
def test_a_layer_that_is_unfrozen_later_trains_in_fp32_and_is_refused_in_bf16(fabric):
    ((inputs, targets),) = batches(fabric, 1)

    def unfreeze_and_step(frozen, dtype):
        model = mlp()
        model[frozen].to(dtype).requires_grad_(False)
        model, optimizer = set_up(fabric, model)
        for _ in range(2):
            before = whole(model[frozen].weight).clone()
            fabric.backward(mse(model(inputs), targets))
            optimizer.step()
            model.requires_grad_(True)
        return (whole(model[frozen].weight) != before).all()

    assert unfreeze_and_step(2, torch.float32)
    with pytest.raises(UsageError, match=r"bfloat16.*Call .float\(\) before fabric.setup"):
        unfreeze_and_step(2, torch.bfloat16)


class Router(nn.Linear):
    """It turns autocast off around a layer, and with `bare` around its own weight too."""

    def __init__(self, bare=False):
        super().__init__(6, 6)
        self.gate, self.bare = nn.Linear(6, 6), bare

    def forward(self, x):
        y = super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.gate(y.float()) + (y.float() @ self.weight if self.bare else 0)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(6))

    def forward(self, x):
        return nn.functional.layer_norm(x, (6,), self.weight)


def _needing_fp32():
    with seeded(0):
        first = nn.Sequential(nn.GroupNorm(1, 4), nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), Router(), Norm())
        spectral = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 1)))
        return nn.Sequential(first, spectral)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@on_ranks(["fsdp1", "fsdp3"])
def test_layers_that_need_fp32_work_although_fsdp_gathers_in_16_bits(fabric, precision):
    """All ranks have the same batch, so that it does not matter whose statistics batch norm uses."""
    dtype, plain = fabric.strategy.precision.dtype, _needing_fp32().to(fabric.device)
    with torch.no_grad():
        for parameter in plain[0].parameters():
            parameter.copy_(parameter.to(dtype))  # as a gather rounds them
    model, optimizer = set_up(fabric, copy.deepcopy(plain))
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).to(fabric.device)
    for training in (True, False):
        output = model.train(training)(inputs)
        with torch.autocast(fabric.device.type, dtype):
            expected = plain.train(training)(inputs).float()
        assert_close(output, expected, 2 * torch.finfo(dtype).eps)
        fabric.backward(output.square().mean() / 64)
        (expected.square().mean() / 64).backward()
    norm = fabric.clip_gradients(model, optimizer, max_norm=0)
    assert_close(norm / nn.utils.clip_grad_norm_(plain.parameters(), 1e9), torch.ones_like(norm), 2e-2)
    assert model[0][2].running_mean.dtype == torch.float32
    assert_close(model[0][2].running_mean, plain[0][2].running_mean, 1e-5)
    each_a_block, optimizer = set_up(fabric, nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4)))
    fabric.backward(each_a_block(inputs).mean())
    assert fabric.clip_gradients(each_a_block, optimizer, max_norm=0, norm_type=torch.inf) == pytest.approx(1 / 4)
    with pytest.raises(UsageError, match=r"param_dtype=torch.float32"):
        fabric.setup(Router(bare=True))(torch.ones(6, device=fabric.device))


@on_ranks(["fsdp2"], precision="bf16-mixed")
def test_such_layers_compile_into_one_graph(fabric):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs, inputs = [], torch.randn(8, 4, device=fabric.device)
    eager, compiled = (fabric.setup(nn.Sequential(_needing_fp32()[0])) for _ in range(2))
    compiled[0].forward = torch.compile(compiled[0].forward, fullgraph=True, backend=backend)
    assert_same(compiled.eval()(inputs), eager.eval()(inputs))
    assert len(graphs) == 1


@on_ranks(["fsdp2"], precision="bf16-mixed")
def test_sharded_blocks_share_one_graph_that_has_no_break(fabric):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs, inputs = [], torch.randn(8, 4, device=fabric.device, requires_grad=True)
    blocks = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(3)]
    model = fabric.setup(nn.Sequential(*blocks))
    torch.compiler.reset()
    for block in blocks:
        block.forward = torch.compile(lambda x, block=block: x + block[1](block[0](x)), fullgraph=True, backend=backend)
    fabric.backward(model(inputs).sum())
    assert len(graphs) == 1


class Experts(nn.Sequential):
    def forward(self, x, index):
        return self[index](x)


@on_ranks(["fsdp2-unsharded"], precision="bf16-mixed")
def test_held_back_gradients_of_other_parameters_add_up_and_can_be_cleared_but_not_edited(fabric):
    model, optimizer = set_up(fabric, Experts(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))))
    inputs = torch.ones(2, device=fabric.device)

    def hold_back():
        with fabric.no_backward_sync(model):
            fabric.backward(model(inputs, 0).sum())

    hold_back()
    optimizer.zero_grad(set_to_none=False)
    hold_back()
    fabric.backward(model(inputs, 1).sum())
    assert whole(model[0].weight.grad).tolist() == whole(model[1][0].weight.grad).tolist() == [[1, 1], [1, 1]]
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    hold_back()
    for parameter in model[0].parameters():
        parameter.grad.mul_(0.5)
    with pytest.raises(UsageError, match="held the gradients back"):
        hold_back()


def test_a_frozen_copy_for_an_average_is_fp32_if_it_is_made_after_set_up():
    model = Fabric(accelerator="cpu", precision="bf16-mixed").setup(mlp().bfloat16())
    assert {parameter.dtype for parameter in copy.deepcopy(model).requires_grad_(False).parameters()} == {torch.float32}
