"""digits_raw.py with fabric. On a Mac, add `--accelerator cpu` to these commands.

fabric run --devices 2 examples/digits.py
fabric run --devices 2 examples/digits.py --fsdp-bf16 --out runs/digits-fsdp
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

from fabric import Fabric

EPOCHS = int(os.environ.get("EPOCHS", 20))


def digits() -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=0.2, random_state=0)
    return TensorDataset(train_x, train_y), TensorDataset(test_x, test_y)


def classifier() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10)),
    )


def main(fabric: Fabric, out: str = "runs/digits.ckpt") -> None:
    torch.manual_seed(0)
    train_set, test_set = digits()
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer = fabric.setup(model, optimizer)
    train = fabric.setup_dataloader(DataLoader(train_set, batch_size=32, shuffle=True))
    test = fabric.setup_dataloader(DataLoader(test_set, batch_size=128))

    for _ in trange(EPOCHS, desc="epoch", disable=not fabric.is_global_zero):
        for images, labels in train:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()

    model.eval()
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        right = fabric.gather(right)
    fabric.print(f"held-out accuracy: {right.float().mean():.1%} of {len(right)} digits")
    fabric.save(out, {"model": model})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", default="runs/digits.ckpt", help="the checkpoint: a file, or under FSDP a folder")
    parser.add_argument("--fsdp-bf16", action="store_true", help="shard with FSDP, and gather the weights in bf16")
    args = parser.parse_args()
    # Where the script does not, `fabric run` chooses the strategy and the precision.
    fabric = Fabric(strategy="fsdp", precision="bf16-mixed") if args.fsdp_bf16 else Fabric()
    fabric.launch(main, args.out)
