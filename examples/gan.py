"""A GAN that draws digits: two models and two optimizers. Run it as `fabric run --devices 2 examples/gan.py`."""

import os

import torch
from matplotlib.image import imsave
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from fabric import Fabric

EPOCHS = int(os.environ.get("EPOCHS", 150))
NOISE = 16


def network(inputs: int, outputs: int) -> nn.Sequential:
    hidden = (nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.5, 0.99))


def main(fabric: Fabric) -> None:
    fabric.seed_everything(fabric.global_rank)  # each rank draws its own noise; set-up makes the weights equal
    artist, critic = network(NOISE, 64).append(nn.Tanh()), network(64, 1)
    artist, artist_optimizer = fabric.setup(artist, adam(artist))
    critic, critic_optimizer = fabric.setup(critic, adam(critic))
    digits = torch.tensor(load_digits().data / 8 - 1, dtype=torch.float32)
    loader = fabric.setup_dataloader(DataLoader(digits, batch_size=64 // fabric.world_size, shuffle=True))

    for _ in range(EPOCHS):
        for real in loader:
            fake = artist(torch.randn(len(real), NOISE, device=fabric.device))

            critic_optimizer.zero_grad()
            fabric.backward(softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean())
            critic_optimizer.step()

            artist_optimizer.zero_grad()
            fabric.backward(softplus(-critic(fake)).mean())
            artist_optimizer.step()

    with torch.no_grad():
        samples = artist(torch.randn(64, NOISE, device=fabric.device)).cpu()
    if fabric.is_global_zero:
        tiles = nn.functional.pad(samples.view(8, 8, 8, 8), (1, 1, 1, 1), value=-1)
        os.makedirs("runs", exist_ok=True)
        imsave("runs/gan.png", torch.kron(tiles.transpose(1, 2).reshape(80, 80), torch.ones(6, 6)), cmap="gray_r")
        print("64 samples are in runs/gan.png")


if __name__ == "__main__":
    Fabric().launch(main)
