"""Models that initialise their weights in each of the ways that constructors do."""

import copy
import math
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fabric._parallel.placement import is_deferred
from fabric._setup.deferred import deferring


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 24, padding_idx=3)
        self.embed.weight.data.normal_(std=0.02)
        self.embed.weight.data[3].zero_()
        self.head = nn.Linear(24, 37)
        self.head.weight = self.embed.weight
        self.qkv = nn.Linear(24, 72)
        with torch.no_grad():
            nn.init.xavier_uniform_(self.qkv.weight[:24])
            nn.init.normal_(self.qkv.weight[24:, ::2], std=0.5)
            self.qkv.weight /= math.sqrt(8)
            self.qkv.bias[24:48] = 1
            for row in self.qkv.weight[:5]:
                row /= row.norm()
        self.qkv.weight.data.t()[0].fill_(2)
        self.zero = nn.Linear(24, 5, bias=False)
        nn.init.zeros_(self.zero.weight)


class Initializers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(20, 13) for _ in range(6))
        nn.init.trunc_normal_(self.layers[0].weight, std=0.5, a=-0.6, b=0.6)
        nn.init.trunc_normal_(self.layers[1].weight, a=1, b=1.2)
        nn.init.orthogonal_(self.layers[2].weight, gain=2)
        nn.init.eye_(self.layers[3].weight)
        nn.init.sparse_(self.layers[4].weight, 0.5)
        nn.init.normal_(self.layers[5].weight, generator=torch.Generator().manual_seed(7))
        self.conv = nn.Conv2d(4, 4, 3)
        nn.init.dirac_(self.conv.weight)
        self.norm = nn.BatchNorm1d(5)
        self.lstm = nn.LSTM(6, 7)


class Computed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaled = nn.Parameter(torch.randn(150, 130) * 0.02)
        self.scalar = nn.Parameter(torch.tensor([2.5, 1]))
        self.decay = nn.Parameter(torch.arange(1.0, 9).repeat(5, 1).log())
        self.several = nn.ParameterList([nn.Parameter(torch.rand(7, 9) - 0.5) for _ in range(2)])
        self.step = nn.Linear(8, 8)
        step = torch.exp(torch.rand(8) * 3).clamp(min=2)
        with torch.no_grad():
            self.step.bias.copy_(step + torch.log(-torch.expm1(-step)))
        step.zero_()
        self.step.weight.data = torch.randn(8, 8).tril()
        self.transposed = nn.Parameter(self.step.weight.detach().t().contiguous())
        self.from_numpy = nn.Parameter(torch.empty(4, 6))
        self.from_numpy.data.copy_(torch.from_numpy(np.linspace(0, 1, 24).reshape(4, 6)))
        self.register_buffer("start", self.step.weight.detach().clone())
        self.register_buffer("noise", torch.randn(5))
        self.spread = self.scaled.std().item()


class Copied(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.target = copy.deepcopy(self.encoder.layers[0].linear1)
        self.encoder.layers[0].linear1.weight.data.mul_(3)
        self.rounded = nn.Linear(9, 9).to(torch.bfloat16).float()
        self.wide = nn.Linear(9, 9, dtype=torch.float64).float()
        self.normed = parametrizations.weight_norm(nn.Linear(6, 10))
        self.spectral = parametrizations.spectral_norm(nn.Linear(6, 10))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            self.old_normed = nn.utils.weight_norm(nn.Linear(6, 10, bias=False))
        self.skipped = nn.utils.skip_init(nn.Linear, 6, 10, bias=False)
        nn.init.kaiming_normal_(self.skipped.weight)


class Reseeded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(3)
            self.second = nn.Linear(8, 8)
        self.third = nn.Linear(8, 8)


class OwnReset(nn.Module):
    """Its constructor runs its `reset_parameters`, and then changes the result."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(6, 8))
        self.reset_parameters()
        self.weight.data.mul_(0.01)

    def reset_parameters(self):
        nn.init.normal_(self.weight)


class Unrecordable(nn.Module):
    """Its weights get their values in ways that cannot be replayed, and so keep their memory."""

    def __init__(self):
        super().__init__()
        self.through_numpy = nn.Linear(6, 6, bias=False)
        self.through_numpy.weight.detach().numpy()[2] = 5
        self.large = nn.Linear(200, 100, bias=False)
        self.large.weight.data.add_(torch.from_numpy(np.ones((100, 200), "float32")))


RECORDABLE = [InPlace, Initializers, Computed, Copied, Reseeded, OwnReset]


def values_of(model):
    """The state dict of a model that was built empty, in plain tensors."""
    return {name: value.compute() if is_deferred(value) else value for name, value in model.state_dict().items()}


def as_if_built_empty(build):
    """A plain model, with the values that `build` gives under `init_module(empty_init=True)`. It must set a seed."""
    with deferring():
        values = values_of(build())
    model = build()
    model.load_state_dict(values)
    return model


def assert_initialised_like(found, build, samples=30):
    """What is the same under every seed is equal. The rest has a mean and a spread like those of `build()`."""
    states = []
    for seed in range(samples):
        torch.manual_seed(seed)
        states.append(build().state_dict())
    assert found.keys() == states[0].keys()
    for name, values in found.items():
        expected = torch.stack([state[name] for state in states])
        assert (values.shape, values.dtype) == (expected.shape[1:], expected.dtype), name
        is_constant = (expected == expected[0]).all(0)
        if is_constant.all() and not torch.equal(values, expected[0]):  # drawn from a seed of the constructor's own
            assert len(values.unique()) > 0.9 * values.numel() and 0.6 < values.std() / expected[0].std() < 1.6, name
            continue
        assert torch.equal(values[is_constant], expected[0][is_constant]), name
        if not is_constant.all():
            drawn, samples_drawn = values[~is_constant].double(), expected[:, ~is_constant].double()
            for measure in (torch.mean, lambda x, dim: x.square().mean(dim).sqrt()):
                usual = measure(samples_drawn, dim=-1)
                assert (measure(drawn, dim=-1) - usual.mean()).abs() <= 5 * usual.std() + 1e-6, name
