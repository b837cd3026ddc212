"""Setting up a module that `torch.jit` has scripted."""

import pytest
import torch
from torch import nn

from fabric.errors import ConfigError
from tests_fabric.helpers.comparing import assert_as_plain, batches, mlp, mse, set_up
from tests_fabric.helpers.harness import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@on_ranks(["single", "ddp2"])
def test_it_trains_as_in_one_process(fabric):
    def loop(own):
        model, optimizer = set_up(own, torch.jit.script(mlp()))
        for inputs, targets in batches(own):
            optimizer.zero_grad()
            own.backward(mse(model(inputs), targets))
            optimizer.step()
        return model

    assert_as_plain(fabric, loop)


@on_ranks(["ddp2"])
def test_its_batch_norm_is_refused_unless_it_may_use_this_ranks_statistics(fabric):
    def scripted():
        return torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))

    inputs = torch.randn(3, 4, device=fabric.device)
    fabric.backward(fabric.setup(scripted(), sync_batchnorm=False)(inputs).sum())
    frozen = scripted().eval()
    for parameter in frozen.parameters():
        parameter.requires_grad_(False)
    fabric.setup(frozen)(inputs)
    with pytest.raises(ConfigError, match="TorchScript.*sync_batchnorm=False"):
        fabric.setup(scripted())
