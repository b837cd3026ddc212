"""The check that a model whose sequence is split treats each position by itself."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fabric.errors import UsageError
from tests_fabric.helpers.cases import cases
from tests_fabric.helpers.gpt import LENGTH, batches, gpt, llama, logits_of, loss_of, mesh_job, sgd, train
from tests_fabric.helpers.harness import assert_same, seeded

WIDTH = 24


class Model(nn.Module):
    """One attention call, with a function of the model and the activations before it, and one after it."""

    def __init__(self, before=None, after=None):
        super().__init__()
        with seeded(0):
            self.linear, self.conv = nn.Linear(WIDTH, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
            self.table = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.before, self.after = before or (lambda model, x: x), after or (lambda model, x: x)

    def forward(self, x, shift=0):
        x = self.linear(x) + (shift[:, None] if torch.is_tensor(shift) else shift)
        x = self.before(self, x).unflatten(-1, (6, 4)).transpose(1, 2)
        return self.after(self, F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2))


def convolve(model, x):
    return x + model.conv(x.mT).mT


def add_table(model, x):
    return x + model.table[: x.shape[1]]


MIXING = {
    "convolution": {"before": convolve},
    "last convolution": {"after": convolve},
    "table": {"before": add_table},
    "linspace": {"before": lambda _, x: x * torch.linspace(1, 2, x.shape[1], device=x.device)[:, None]},
    "mean": {"before": lambda _, x: x - x.mean(1, keepdim=True)},
    "recurrence, and only a loss": {"before": lambda _, x: x.cumsum(1), "after": lambda _, x: x.square().mean()},
    "shift in the loss": {"after": lambda _, x: F.mse_loss(x[:, 1:], x[:, :-1].flip(0)) * x[:, 0].square().mean()},
    "pooling": {"after": lambda _, x: x.mean(1)},
    "flattened": {"after": lambda _, x: x.roll(1, 1).flatten(0, 1)},
    "dropout": {"before": lambda model, x: F.dropout(convolve(model, x), 0.5)},
}
POSITION_WISE = {
    "features are counted": {"before": lambda _, x: (x.unflatten(-1, (6, 4)) * torch.arange(4).to(x)).flatten(2)},
    "only a loss": {"after": lambda _, x: x.square().mean()},
    "a loss for each row": {"after": lambda _, x: x.square().mean((1, 2))},
    "a pooler beside the output": {"after": lambda _, x: (x, x[:, 0])},
    "channels first": {"after": lambda _, x: x.mT},
    "flattened": {"after": lambda _, x: x.flatten(0, 1)},
    "dropout in any mode": {"before": lambda _, x: F.dropout(x, 0.5)},
    "noise": {"before": lambda _, x: x + torch.randn_like(x)},
}


def _inputs(fabric, *shape):
    return torch.randn(shape or (2, LENGTH, WIDTH), generator=torch.Generator().manual_seed(1)).to(fabric.device)


def _refused(options, fabric):
    model = fabric.setup(Model(**options))
    for _ in range(2):
        refusal = pytest.raises(UsageError, match="model mixes positions outside attention")
        with refusal, fabric.context_parallel(_inputs(fabric)) as x:
            model(x)
            pytest.fail("The forward was not refused.")


def _accepted(options, fabric):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = fabric.setup(Model(**options))
        with fabric.context_parallel(_inputs(fabric)) as x:
            model(x)


def _argument_that_is_not_split(fabric):
    """It has, by chance, a dimension of the length of a part."""
    model, rows = fabric.setup(Model()), LENGTH // fabric.world_size
    with fabric.context_parallel(_inputs(fabric, rows, LENGTH, WIDTH)) as x:
        model(x, _inputs(fabric, rows, WIDTH))


VERDICTS = {
    **{f"refused: {name}": partial(_refused, options) for name, options in MIXING.items()},
    **{f"accepted: {name}": partial(_accepted, options) for name, options in POSITION_WISE.items()},
    "accepted: an argument that is not split": _argument_that_is_not_split,
}


@cases(VERDICTS)
@pytest.mark.parametrize(("mesh", "precision"), [("context=3", "32-true"), ("context=2", "bf16-mixed")])
def test_a_model_is_refused_if_and_only_if_it_mixes_or_numbers_positions(mesh, precision, case):
    case.run(mesh_job(mesh), precision=precision)


def _table_of_zeros(fabric):
    model = Model(add_table)
    nn.init.zeros_(model.table)
    model, optimizer = fabric.setup(model, sgd(model))
    with fabric.context_parallel(_inputs(fabric)) as x:
        fabric.backward(model(x).square().mean())
    optimizer.step()
    with pytest.raises(UsageError, match="numbers them itself"), fabric.context_parallel(_inputs(fabric)) as x:
        model(x)


def _keeps_count(model, x):
    model.calls += 1
    model.seen += 1
    model.notes.append(torch.rand(()).item())
    return x


def _no_trace(fabric):
    model = Model(_keeps_count)
    model.calls, model.notes = 0, []
    model.register_buffer("seen", torch.zeros(()))
    notes, model = model.notes, fabric.setup(model)
    for step in (1, 2):
        torch.manual_seed(0)
        with fabric.context_parallel(_inputs(fabric)) as x:
            fabric.backward(model(x).square().mean())
        assert (model.calls, model.seen.item(), len(notes), model.training) == (step, step, step, True)
        assert model.linear.weight.grad.to_local().any()
    assert notes[0] == notes[1]

    model, gradients = fabric.setup(gpt(dropout=0.3)), []
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        with fabric.context_parallel(fabric.to_device(next(batches()))) as (tokens, positions, labels):
            fabric.backward(loss_of(logits_of(model, tokens, positions), labels.abs() % 7))
        gradients.append([parameter.grad.to_local().clone() for parameter in model.parameters()])
    assert_same(*gradients)


def test_the_checked_step_is_like_any_other():
    mesh_job("context=2").run(_no_trace, precision="bf16-mixed")


def test_a_table_of_zeros_is_found_once_it_has_trained():
    mesh_job("context=2").run(_table_of_zeros)


def _real_models(fabric, accepted, refused):
    for model in accepted:
        model, optimizer = fabric.setup(model, sgd(model))
        assert train(fabric, model, optimizer, batches(1)).isfinite().all()
    for message, model in refused:
        model, optimizer = fabric.setup(model, sgd(model))
        with pytest.raises(UsageError, match=message):
            train(fabric, model, optimizer, batches(1))


@pytest.mark.cpu_only("on a GPU, transformers runs experts with kernels that the simulator lacks")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_transformers_models(precision):
    transformers = pytest.importorskip("transformers")

    def llama4(floor_scale):
        sizes = llama().config.to_diff_dict()
        sizes = {name: value for name, value in sizes.items() if name.endswith(("_size", "_heads", "_layers", "_dim"))}
        options = {"num_local_experts": 2, "no_rope_layer_interval": 2, "intermediate_size_mlp": 48, "pad_token_id": 0}
        return transformers.Llama4ForCausalLM(
            transformers.Llama4TextConfig(**sizes, **options, floor_scale=floor_scale)
        )

    experts = llama("Mixtral", num_local_experts=4, output_router_logits=True, attention_dropout=0.2)
    # No rank's part reaches this floor_scale, but the whole sequence does.
    refused = [("attn_temperature_tuning.*floor_scale=12", llama4(LENGTH))]
    mesh_job("context=2").run(_real_models, [experts, llama4(8192)], refused, precision=precision)
