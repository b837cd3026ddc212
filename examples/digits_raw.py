"""A small convolutional classifier for scikit-learn's digits, in plain PyTorch. digits.py is this with fabric."""

import os

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange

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


def main() -> None:
    torch.manual_seed(0)
    train_set, test_set = digits()
    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    train = DataLoader(train_set, batch_size=32, shuffle=True)
    test = DataLoader(test_set, batch_size=128)

    for _ in trange(EPOCHS, desc="epoch"):
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
    print(f"held-out accuracy: {right.float().mean():.1%} of {len(right)} digits")
    os.makedirs("runs", exist_ok=True)
    torch.save({"model": model.state_dict()}, "runs/digits.ckpt")


if __name__ == "__main__":
    main()
