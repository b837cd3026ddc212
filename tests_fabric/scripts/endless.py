"""Runs collectives on a loader with workers until something goes wrong. Arguments: strategy, devices."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from fabric import Fabric


def loop(fabric):
    loader = DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork")
    if fabric.global_rank == 1:
        subprocess.Popen(["sleep", "1000"])  # a helper of the user's, which must go too
    for step, _ in enumerate(fabric.setup_dataloader(loader)):
        fabric.all_reduce(torch.ones(1000))
        if step == 0:
            Path(f"pid{fabric.global_rank}").write_text(str(os.getpid()))
        if fabric.global_rank == 1 and Path("raise").exists():
            raise ZeroDivisionError("the first cause")
        time.sleep(0.02)


if __name__ == "__main__":
    Fabric(accelerator="cpu", strategy=sys.argv[1], devices=sys.argv[2]).launch(loop)
