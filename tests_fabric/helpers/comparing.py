"""Running one loop through fabric on each rank, and in plain PyTorch on the whole batch."""

import contextlib

import torch
from torch import nn

from tests_fabric.helpers.harness import assert_close, seeded, share, whole


class Plain:
    """Stands in for a Fabric, and does what plain PyTorch does in one process."""

    device = torch.device("cpu")

    def setup_module(self, module):
        return module

    def setup_optimizers(self, optimizer):
        return optimizer

    def backward(self, loss, **options):
        loss.backward(**options)

    def full_parameters(self, module):
        return contextlib.nullcontext()

    def no_backward_sync(self, module, enabled=True):
        return contextlib.nullcontext()


def mlp():
    """Its first two layers are of one class, so that FSDP makes each a block."""
    with seeded(0):
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))


def batches(fabric, steps=3):
    """This rank's (inputs, targets) of each step."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        batch = torch.randn(12, 4, generator=generator), torch.randn(12, 1, generator=generator) / 4
        yield batch if isinstance(fabric, Plain) else share(fabric, batch)


def mse(outputs, targets):
    """Small enough for fp16's first loss scale."""
    return nn.functional.mse_loss(outputs, targets) / 8


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, weight_decay=0.01)


def set_up(fabric, model, make=sgd):
    model = fabric.setup_module(model)
    return model, fabric.setup_optimizers(make(model.parameters()))


def fit(fabric, model, optimizer, loss=None):
    for inputs, targets in batches(fabric):
        optimizer.zero_grad()
        fabric.backward(loss(inputs, targets) if loss else mse(model(inputs), targets))
        optimizer.step()
    return model


def assert_as_plain(fabric, loop):
    """`loop(fabric)` returns a module or a list of them, whose weights must be those of `loop(Plain())`."""

    def values(result):
        modules = result if isinstance(result, list) else [result]
        tensors = [whole(tensor) for module in modules for tensor in module.state_dict().values()]
        return [tensor.float() if tensor.dtype == torch.float16 else tensor for tensor in tensors]

    tolerances = {"32-true": 1e-5, "16-mixed": 2e-3, "16-true": 3e-3, "bf16-mixed": 2e-2}
    tolerance = tolerances[fabric.strategy.precision.precision]
    assert_close(values(loop(fabric)), values(loop(Plain())), tolerance)
