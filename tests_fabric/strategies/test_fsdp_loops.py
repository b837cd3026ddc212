"""Loops that torch's FSDP alone gets wrong, or fails on deep inside."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fabric import Fabric
from fabric.errors import ConfigError, MismatchError, UsageError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.comparing import Plain, assert_as_plain, batches, fit, mlp, mse, set_up
from tests_fabric.helpers.costs import collectives
from tests_fabric.helpers.harness import (
    GLOO,
    JOBS,
    Job,
    assert_same,
    jobs,
    lm_loss,
    on_ranks,
    seeded,
    share,
    tiny_lm,
    token_batches,
    weights,
)

FSDP = ["fsdp3", "hybrid2x2"]


class Routed(nn.Module):
    """Keeps a loss aside, as a mixture of experts does to balance them."""

    def __init__(self):
        super().__init__()
        self.router, self.main = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        self.loss = gates.square().mean()
        return self.main(x) * gates


def loss_kept_aside(fabric):
    with seeded(0):
        model, optimizer = set_up(fabric, nn.Sequential(Routed(), Routed(), nn.Linear(4, 1)))
    return fit(fabric, model, optimizer, lambda x, y: mse(model(x), y) + model[0].loss + model[1].loss)


def only_the_loss_kept_aside(fabric):
    with seeded(0):
        model, optimizer = set_up(fabric, Routed())
    return fit(fabric, model, optimizer, lambda x, y: model(x) is not None and model.loss)


class Policy(nn.Module):
    """Has no blocks, and returns something that FSDP cannot look into."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.body, self.mean, self.spread = nn.Linear(4, 4), nn.Linear(4, 1), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        normal = torch.distributions.Normal(self.mean(x).float(), self.spread.float().exp())
        return torch.distributions.Independent(normal, 1)

    def training_step(self, x, y):
        return -sum(self(self.body(view)).log_prob(y).mean() for view in (x, -x)) / 8


def distribution_as_output(fabric):
    model, optimizer = set_up(fabric, Policy())
    return fit(fabric, model, optimizer, lambda x, y: -model(x).log_prob(y).mean() / 8)


def method_that_calls_forward(fabric):
    model, optimizer = set_up(fabric, Policy())
    return fit(fabric, model, optimizer, model.training_step)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def root_recomputed(fabric):
    with seeded(0):
        model, optimizer = set_up(fabric, Recomputed(nn.LayerNorm(4), mlp(), nn.PReLU()))
    return fit(fabric, model, optimizer, lambda x, y: mse(model(x), y) + mse(model(-x), y))


def edit_between_two_forwards(fabric):
    model, optimizer = set_up(fabric, nn.Sequential(mlp(), nn.PReLU()))
    model(next(batches(fabric))[0])  # with gradients, and no backward pass
    model[1].weight.data.mul_(-4)
    return fit(fabric, model, optimizer)


def inference_mode_first(fabric):
    model, optimizer = set_up(fabric, mlp())
    with torch.inference_mode():
        model(next(batches(fabric))[0])
    return fit(fabric, model, optimizer)


def average_of_weights(fabric):
    model = nn.Sequential(mlp(), nn.PReLU())
    average = fabric.setup_module(copy.deepcopy(model))
    model, optimizer = set_up(fabric, model)
    for inputs, _ in batches(fabric, 2):
        fit(fabric, model, optimizer, lambda x, y: mse(model(x), y + average(x).detach()))
        model(inputs)  # with gradients, and no backward pass
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.3)
    return [model, average]


def edits_between_forward_and_backward(fabric):
    model, optimizer = set_up(fabric, nn.Sequential(mlp(), nn.PReLU()))
    edits = [
        model.zero_grad,
        lambda: model.zero_grad(set_to_none=False),
        lambda: [setattr(parameter, "grad", None) for parameter in model.parameters()],
        lambda: [parameter.grad.data.zero_() for parameter in model.parameters() if parameter.grad is not None],
        lambda: None,
        lambda: (model.zero_grad(), model[1].requires_grad_(False)),
        model.zero_grad,
    ]
    for backward in (fabric.backward, torch.Tensor.backward):
        for edit, (inputs, targets) in zip(edits, batches(fabric, len(edits)), strict=True):
            loss = mse(model(inputs), targets)
            edit()
            backward(loss)
            optimizer.step()
        model.requires_grad_(True)
    return model


def hooks_and_a_move_while_a_loss_is_alive(fabric):
    (model, optimizer), calls = set_up(fabric, mlp()), []
    model[2].weight.register_post_accumulate_grad_hook(lambda parameter: calls.append(parameter.grad is not None))
    inputs, targets = next(batches(fabric))
    fabric.backward(loss := mse(model(inputs), targets))
    assert calls == [True] and loss.grad_fn is not None
    return fit(fabric, model.to(fabric.device), optimizer)


LOOPS = [
    hooks_and_a_move_while_a_loss_is_alive,
    loss_kept_aside,
    only_the_loss_kept_aside,
    distribution_as_output,
    method_that_calls_forward,
    root_recomputed,
    edit_between_two_forwards,
    inference_mode_first,
    average_of_weights,
    edits_between_forward_and_backward,
]


@cases(LOOPS)
@pytest.mark.parametrize(
    ("job", "precision"),
    [
        ("fsdp3", "32-true"),
        ("fsdp3", "bf16-mixed"),
        ("hybrid2x2", "32-true"),
        pytest.param("hybrid2x2", "bf16-mixed", marks=pytest.mark.slow),
    ],
)
def test_loops_that_are_made_right(job, precision, case):
    case.run(JOBS[job], assert_as_plain, precision=precision)


def _between_forward_and_backward(fabric):
    model, optimizer = set_up(fabric, nn.Sequential(mlp(), nn.PReLU()))
    fit(fabric, model, optimizer)
    shards = list(model.parameters())
    grads = [shard.grad for shard in shards]
    loss = model(next(batches(fabric))[0]).sum()
    for shard, grad, found in zip(shards, grads, model.module.parameters(), strict=True):
        assert found is shard and found.grad is grad
    assert not torch.overrides.has_torch_function((loss,))
    with collectives() as calls:
        fabric.backward(loss)
    return sum(call.name == "all_gather" and call.nbytes > 0 for call in calls)


def test_the_model_holds_its_shards_after_a_forward_and_gathers_no_more_for_that():
    gathers = {
        name: Job(partial(FSDPStrategy, sharding_strategy=name), 2, env=GLOO).run(_between_forward_and_backward)[0]
        for name in ("FULL_SHARD", "SHARD_GRAD_OP")
    }
    assert gathers == {"FULL_SHARD": 3, "SHARD_GRAD_OP": 0}  # the three blocks, and not the root


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, routes):
        return torch.stack([self.experts[route](row) for row, route in zip(x, routes, strict=True)])


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.layers = nn.ModuleList([Experts(), Experts()])

    def forward(self, x, routes):
        return self.layers[1](self.layers[0](x, routes), routes)[:, :1]


def _routes(fabric):
    """Each rank's rows choose other experts, and none chooses the last."""
    routes = torch.arange(12) // 4
    return (routes if isinstance(fabric, Plain) else share(fabric, [routes])[0]).tolist()


@on_ranks(FSDP)
def test_experts_inside_a_block_may_differ_by_rank(fabric):
    def loop(fabric):
        model, optimizer = set_up(fabric, Mixture())
        fit(fabric, model, optimizer, lambda x, y: mse(model(x, _routes(fabric)), y))
        assert model.layers[1].experts[3].weight.grad is None
        return model

    assert_as_plain(fabric, loop)


def _experts_as_blocks(fabric):
    model, optimizer = set_up(fabric, Experts())
    fit(fabric, model, optimizer, lambda x, y: mse(model(x, _routes(fabric))[:, :1], y))


def test_ranks_that_run_other_blocks_are_refused():
    with pytest.raises(MismatchError, match=r"(?s)'experts.0'.*'experts.1'.*auto_wrap_policy"):
        JOBS["fsdp3"].run(_experts_as_blocks)


class Probed(nn.Linear):
    """Keeps a loss aside that has a layer to itself."""

    def __init__(self):
        super().__init__(4, 4)
        self.probe = nn.Linear(4, 4)

    def forward(self, x):
        output = super().forward(x).tanh()
        self.loss = self.probe(output).square().mean()
        return output


@on_ranks(["fsdp2"])
def test_a_step_after_a_bare_backward_of_a_loss_kept_aside_is_refused(fabric):
    model, optimizer = set_up(fabric, Routed())
    model(next(batches(fabric))[0])
    model.loss.backward()
    with pytest.raises(UsageError, match="went round them"):
        optimizer.step()


def _probed():
    return nn.Sequential(Probed(), Probed())


def _slope(model, x):
    return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].sum()


def _gradients_of_shards(model, x):
    return torch.autograd.grad(model(x).sum(), list(model.parameters()), allow_unused=True)


REFUSED_LOSSES = {
    "torch.func": ("torch.func .*full_parameters", mlp, lambda model, x: torch.func.jvp(model, (x,), (x,))),
    "a layer that only a loss kept aside uses": (
        "went round them",
        _probed,
        lambda model, x: model(x).sum() + model[1].loss,
    ),
    "weight penalty": (
        "penalty.*full_parameters",
        mlp,
        lambda model, x: model(x).sum() + model[0].weight.square().sum(),
    ),
    "gathered weight penalty": (
        "penalty.*full_parameters",
        mlp,
        lambda model, x: model[0].weight.square().sum().full_tensor(),
    ),
    "gradient penalty": ("gradient penalty.*full_parameters", mlp, _slope),
    "autograd.grad of shards": ("gradients of FSDP's shards", mlp, _gradients_of_shards),
}


def _refuse_loss(fabric, message, build, loss):
    model, (inputs, _) = fabric.setup_module(build()), next(batches(fabric))
    with pytest.raises(UsageError, match=message):
        fabric.backward(loss(model, inputs))


@cases(REFUSED_LOSSES)
@jobs(["fsdp2"])
def test_a_loss_that_cannot_be_made_right_is_named(job, case):
    case.run(job, _refuse_loss)


@on_ranks(["fsdp3", "tp2", "zero3"])
def test_torch_save_refuses_one_ranks_shards(fabric, tmp_path):
    model = tiny_lm()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    fabric.backward(lm_loss(model, *share(fabric, token_batches(1)[0])))
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["lr"] == 1e-3
    for owner in (optimizer, model) if fabric.strategy.shards_model else (optimizer,):
        with pytest.raises(UsageError, match=r"fabric.save\(path"):
            torch.save({"entry": owner.state_dict()}, tmp_path / str(fabric.global_rank))
        owner.load_state_dict(copy.deepcopy(owner.state_dict()))
    fabric.save(tmp_path / "by hand", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    saved = fabric.load(tmp_path / "by hand")
    assert_same(saved["model"], weights(model))
    assert len(saved["optimizer"]["state"]) == sum(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "precision", "message"),
    [
        ({"param_dtype": "bf16"}, "bf16-mixed", "param_dtype='bf16' is not valid"),
        ({"reduce_dtype": torch.float16}, "bf16-mixed", "needs a loss scale"),
        ({"param_dtype": torch.bfloat16}, "16-mixed", "contradicts precision='16-mixed'"),
    ],
)
def test_dtypes_that_do_not_fit_the_precision(options, precision, message):
    with pytest.raises(ConfigError, match=message):
        Fabric(accelerator="cpu", strategy=FSDPStrategy(**options), precision=precision)


def _accumulate(fabric):
    def loop(own):
        model, optimizer = set_up(own, mlp())
        for inputs, targets in batches(own):
            optimizer.zero_grad()
            if own is not fabric:
                own.backward(mse(model(inputs), targets))
            for rows in (slice(0, 1), slice(1, 2), slice(2, None)) if own is fabric else ():
                with own.no_backward_sync(model, enabled=rows.stop is not None):
                    own.backward(mse(model(inputs[rows]), targets[rows]), weight=len(inputs[rows]))
            optimizer.step()
        return model

    assert_as_plain(fabric, loop)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_weighted_accumulation_with_16_bit_parameters(precision, dtype):
    for reduce_dtype in (None, torch.float32):
        strategy = partial(FSDPStrategy, param_dtype=dtype, reduce_dtype=reduce_dtype, accumulate_unsharded=True)
        Job(strategy, 3).run(_accumulate, precision=precision)


def data_assigned_before_a_step(fabric, model, optimizer):
    model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
    with pytest.raises(UsageError, match=r"p.data.copy_\(new\)"):
        fit(fabric, model, optimizer)


def data_assigned_before_a_state_dict(fabric, model, optimizer):
    model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
    with pytest.raises(UsageError, match="full_parameters"):
        model.state_dict()
    model.state_dict()  # the model is usable again


def state_loaded_with_assign(fabric, model, optimizer):
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    with pytest.raises(ConfigError, match="assign=True"):
        fabric.setup_optimizers(torch.optim.SGD(model.parameters()))


def parameter_replaced(fabric, model, optimizer):
    model[4].bias = nn.Parameter(torch.ones(1, device=fabric.device))
    with pytest.raises(UsageError, match="Linear.bias was replaced"):
        model(next(batches(fabric))[0])


def _after_training(fabric, change):
    model, optimizer = set_up(fabric, mlp())
    change(fabric, fit(fabric, model, optimizer), optimizer)


@cases([data_assigned_before_a_step, data_assigned_before_a_state_dict, state_loaded_with_assign, parameter_replaced])
@jobs(["fsdp2"])
def test_what_fsdp_would_undo_or_miss_is_named(job, case):
    case.run(job, _after_training)


@pytest.mark.cpu_only("the simulator has no sparse tensors")
@on_ranks(["fsdp2"])
def test_a_sparse_gradient_is_refused(fabric):
    model = fabric.setup_module(nn.Embedding(4, 2, sparse=True))
    with pytest.raises(UsageError, match="sparse=False"):
        fabric.backward(model(torch.tensor([1], device=fabric.device)).sum())
