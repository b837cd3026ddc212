"""Tensor parallelism: each rank holds a slice of every wide layer.

Run it as `fabric run --devices 2 examples/tensor_parallel.py`.
"""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric
from fabric.strategies import ModelParallelStrategy

EPOCHS = int(os.environ.get("EPOCHS", 5))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(64, 768), nn.Linear(768, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(x).relu())


def parallelize(model: Classifier, mesh: DeviceMesh) -> nn.Module:
    """Cut `up` by its outputs and `down` by its inputs, so that one all-reduce joins the pair."""
    return parallelize_module(model, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def main(fabric: Fabric) -> None:
    fabric.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16

    model = fabric.setup_module(Classifier())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=3e-3))
    # The ranks that share a layer get the same batches.
    loader = fabric.setup_dataloader(DataLoader(TensorDataset(images[360:], labels[360:]), batch_size=64, shuffle=True))
    fabric.print(f"a rank holds {len(model.up.weight.to_local())} of {len(model.up.weight)} rows")

    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()

    with torch.no_grad():  # on all ranks, since forward communicates
        guesses = model(fabric.to_device(images[:360])).argmax(1).cpu()
    fabric.print(f"held-out accuracy: {(guesses == labels[:360]).float().mean():.1%}")
    fabric.save("runs/tensor_parallel", {"model": model, "optimizer": optimizer})


if __name__ == "__main__":
    Fabric(strategy=ModelParallelStrategy(parallelize)).launch(main)
