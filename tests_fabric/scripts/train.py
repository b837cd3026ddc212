"""A training job that resumes, stops on request, and writes its final weights."""

import argparse
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric

parser = argparse.ArgumentParser()
parser.add_argument("--ranks", default="auto")
parser.add_argument("--start", default="auto", help="the strategy")
parser.add_argument("--out", default=".", type=Path)
parser.add_argument("--epochs", default=3, type=int)
parser.add_argument("--save-every", default=0, type=int)
parser.add_argument("--workers", default=0, type=int)
parser.add_argument("--pace", default=0, type=float, help="seconds a step, for as long as the file `slowly` exists")


def train(fabric, options):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(120, 8), torch.randn(120, 1))
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloader(DataLoader(data, 4, shuffle=True, num_workers=options.workers))
    state, folder = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}, options.out / "checkpoints"
    fabric.print(f"resumed from {fabric.resume(folder, state)}", flush=True)
    fabric.should_stop()
    announced = False
    for _ in range(loader.epoch, options.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            state["step"] += 1
            if not announced:
                announced = Path(f"pid{fabric.global_rank}").write_text(str(os.getpid()))
            if Path("slowly").exists():
                time.sleep(options.pace)
            stop = fabric.should_stop()
            if stop or (options.save_every and state["step"] % options.save_every == 0):
                saving = Path(f"saving{fabric.global_rank}")
                saving.touch()
                fabric.checkpoint(folder, state, step=state["step"], keep=2)
                saving.unlink()
            if stop:
                print(f"rank {fabric.global_rank} stopped at step {state['step']}", flush=True)
                return
    fabric.save(options.out / "final.pt", {"model": model, "step": state["step"]})
    fabric.print(f"done on {fabric.world_size} ranks", flush=True)


if __name__ == "__main__":
    options = parser.parse_args()
    Fabric(accelerator="cpu", devices=options.ranks, strategy=options.start).launch(train, options)
