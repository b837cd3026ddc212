"""Loops that torch's FSDP alone gets wrong, or fails on deep inside."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from fabric import Fabric
from fabric.errors import ConfigError, MismatchError, UsageError
from fabric.strategies import FSDPStrategy
from tests_fabric.helpers.comparing import Plain, assert_as_plain, batches, fit, mlp, mse, set_up
from tests_fabric.helpers.harness import JOBS, Job, on_ranks, seeded, share

FSDP = ["fsdp3", "hybrid2x2"]
PRECISIONS = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])


class Box:
    def __init__(self, value):
        self.value = value


class Probed(nn.Module):
    """Keeps a loss aside, and returns something that FSDP cannot look into."""

    def __init__(self):
        super().__init__()
        self.main, self.probe = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, box):
        output = self.main(box.value).tanh()
        self.loss = self.probe(output).square().mean() / 8
        return Box(output)


class Probes(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.blocks, self.head = nn.Sequential(Probed(), Probed()), nn.Linear(4, 1)

    def forward(self, x):
        return Box(self.head(self.blocks(Box(x)).value))


def losses_kept_aside(fabric):
    model, optimizer = set_up(fabric, Probes())
    fit(
        fabric,
        model,
        optimizer,
        lambda x, y: mse(model(x).value.float(), y) + sum(block.loss for block in model.blocks),
    )
    return fit(fabric, model, optimizer, lambda x, y: model(x) and model.blocks[0].loss)


def gradient_penalty(fabric):
    model, optimizer = set_up(fabric, mlp())

    def loss(inputs, targets):
        outputs = model(inputs.requires_grad_())
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        return mse(outputs, targets) + (slope.norm(dim=1) - 1).square().mean() / 8

    warnings.filterwarnings("ignore", "This loss is built on a gradient")
    return fit(fabric, model, optimizer, loss)


def weight_penalty(fabric):
    model, optimizer = set_up(fabric, nn.Sequential(mlp(), nn.PReLU()))

    def penalty():
        return sum(parameter.square().sum() for parameter in model.parameters()) / 50

    fit(fabric, model, optimizer, lambda x, y: mse(model(x), y) + penalty())
    fit(fabric, model, optimizer, lambda x, y: penalty() + mse(model(x), y))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    return model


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


LOOPS = [
    losses_kept_aside,
    gradient_penalty,
    weight_penalty,
    inference_mode_first,
    average_of_weights,
    edits_between_forward_and_backward,
]


@PRECISIONS
@on_ranks(FSDP)
def test_loops_that_are_made_right(fabric, precision):
    for loop in LOOPS:
        assert_as_plain(fabric, loop)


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


@on_ranks(["fsdp2"])
def test_what_cannot_be_made_right_is_named(fabric):
    original = mlp()
    model, optimizer = set_up(fabric, original)
    ((inputs, _),) = batches(fabric, 1)
    with pytest.raises(UsageError, match="torch.func .*ddp_sharded"):
        torch.func.jvp(model, (inputs,), (inputs,))
    with pytest.raises(UsageError, match="penalty on the weights"):
        fit(fabric, model, optimizer, lambda x, y: mse(model(x), y) + original[0].weight.square().sum())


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


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@on_ranks(["fsdp2"])
def test_what_fsdp_would_undo_or_miss_is_named(fabric):
    ((inputs, _),) = batches(fabric, 1)
    model, optimizer = set_up(fabric, mlp())
    with pytest.raises(UsageError, match="gradients of FSDP's shards"):
        torch.autograd.grad(model(inputs).sum(), list(model.parameters()), allow_unused=True)
    fit(fabric, model, optimizer)

    model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
    with pytest.raises(UsageError, match=r"p.data.copy_\(new\)"):
        fit(fabric, model, optimizer)

    fabric.backward(model(inputs).sum(), create_graph=True)
    with pytest.raises(UsageError, match="cannot be differentiated"):
        torch.autograd.grad(model[0].weight.grad.sum(), model[0].weight)

    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    with pytest.raises(ConfigError, match="assign=True"):
        fabric.setup_optimizers(torch.optim.SGD(model.parameters()))

    model[4].bias = nn.Parameter(torch.ones(1, device=fabric.device))
    with pytest.raises(UsageError, match="Linear.bias was replaced"):
        model(inputs)


@pytest.mark.cpu_only("the simulator has no sparse tensors")
@on_ranks(["fsdp2"])
def test_a_sparse_gradient_is_refused(fabric):
    model = fabric.setup_module(nn.Embedding(4, 2, sparse=True))
    with pytest.raises(UsageError, match="sparse=False"):
        fabric.backward(model(torch.tensor([1], device=fabric.device)).sum())
