"""Quantization-aware training with torchao, ending in a model with int8 weights and activations.

Run it as `fabric run --devices 2 examples/quantization.py`.
"""

import os

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_
from torchao.quantization.qat import QATConfig

from fabric import Fabric

EPOCHS = int(os.environ.get("EPOCHS", 15))
INT8 = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int8, weight_granularity=PerAxis(0))


def main(fabric: Fabric) -> None:
    fabric.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train_x, test_x, train_y, test_y = train_test_split(images.float() / 16, labels, test_size=0.2, random_state=0)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    quantize_(model, QATConfig(INT8, step="prepare"))  # before set-up, since it replaces layers
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
    loader = fabric.setup_dataloader(DataLoader(TensorDataset(train_x, train_y), batch_size=32, shuffle=True))

    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()

    quantized = model.module.cpu().eval()
    quantize_(quantized, QATConfig(INT8, step="convert"))
    with torch.no_grad():
        accuracy = (quantized(test_x).argmax(1) == test_y).float().mean()
    fabric.print(f"weights: {quantized[0].weight.qdata.dtype}, held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    Fabric().launch(main)
