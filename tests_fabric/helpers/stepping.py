"""A training step for tests of loaders, which tell loops from peeks by optimizer steps."""

import torch


def trainer(fabric):
    """A function that takes a training step, with a bare `loss.backward()`."""
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))

    def train():
        optimizer.zero_grad()
        model(torch.ones(1, device=fabric.device)).sum().backward()
        optimizer.step()

    return train
