"""The training run of the soak. It is small, and in float64, so that any number of ranks matches plain PyTorch."""

import functools
import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from fabric import Fabric
from fabric.errors import CheckpointError
from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.soak.stores import CHECKPOINTS, location

STRATEGIES = {"ddp": DDPStrategy, "zero": ZeROStrategy, "fsdp": FSDPStrategy}
GLOBAL_BATCH, BATCHES = 6, 7
TOLERANCE = 1e-9


@dataclass(frozen=True)
class Setting:
    strategy: str
    ranks: int
    shared_memory: bool
    blocking: bool
    storage: str = "disk"
    timeout: float = 600

    def fabric(self, start_method="fork"):
        os.environ["FABRIC_SHARED_MEMORY"] = str(int(self.shared_memory))
        strategy = STRATEGIES[self.strategy](start_method=start_method, timeout=timedelta(seconds=self.timeout))
        return Fabric(accelerator="cpu", devices=self.ranks, strategy=strategy, loggers=Logger())


class Logger:
    """Keeps nothing, and fails on request."""

    is_full = False

    def log_metrics(self, metrics, step=None):
        pass

    def save(self):
        if self.is_full:
            raise OSError("No space left on the log's device")


class Findings:
    """What the ranks tell the trial. It goes through files, so that it outlives a kill."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def add(self, kind, text=""):
        with (self.folder / f"{kind}.txt").open("a") as file:
            file.write(f"{text}\n")

    def read(self, kind):
        path = self.folder / f"{kind}.txt"
        return path.read_text().splitlines() if path.exists() else []

    def clear(self, kind):
        (self.folder / f"{kind}.txt").unlink(missing_ok=True)

    def last_saved(self):
        """The step of the latest checkpoint that a rank has been told is committed."""
        return int(["0", *self.read("saved")][-1])


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return model, optimizer, scheduler, torch.randn(GLOBAL_BATCH * BATCHES, 4, dtype=torch.float64)


def _loss(model, batch):
    return (model(batch) - batch[:, :1].sin()).square().mean()


@functools.cache
def plain_weights(steps):
    """The weights of plain PyTorch in one process after so many steps."""
    with torch.random.fork_rng(devices=[]):
        model, optimizer, scheduler, data = parts()
    for batch in itertools.islice(itertools.cycle(data.split(GLOBAL_BATCH)), steps):
        optimizer.zero_grad()
        _loss(model, batch).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def are_right(weights, steps):
    return all((weights[name] - plain).abs().max() < TOLERANCE for name, plain in plain_weights(steps).items())


class Training:
    """One rank's loop."""

    def __init__(self, fabric, setting, folder):
        self.fabric, self.setting, self.findings = fabric, setting, Findings(folder)
        self.checkpoints = location(Path(folder) / CHECKPOINTS, setting.storage)
        model, optimizer, self.scheduler, data = parts()
        self.model, self.optimizer = fabric.setup(model, optimizer)
        self.loader = fabric.setup_dataloaders(DataLoader(data, batch_size=GLOBAL_BATCH // fabric.world_size))
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "loader")} | {"step": 0}
        self.batches = self._endless_batches()
        self._last_step = None

    @property
    def step(self):
        return self.state["step"]

    def resume(self):
        promised = self.findings.last_saved()
        self._last_step = self.fabric.resume(self.checkpoints, self.state)
        if self.step < promised:
            self.findings.add("lost checkpoint", f"step {promised} was saved, but the run resumed at {self.step}")
        self.check_weights("after a resume")

    def check_weights(self, when):
        weights = self.fabric.full_state_dict(self.model)
        if self.fabric.is_global_zero and not are_right(weights, self.step):
            self.findings.add("wrong weights", f"{when}, at step {self.step}")

    def checkpoint(self, blocking=None):
        step, blocking = self.step, self.setting.blocking if blocking is None else blocking
        may_be_refused = self.setting.storage != "disk" and step == self._last_step  # the others are write-once
        self._last_step, blocking = step, blocking or may_be_refused
        try:
            future = self.fabric.checkpoint(self.checkpoints, self.state, step, keep=2, blocking=blocking)
        except CheckpointError as error:
            if may_be_refused and "cannot replace it" in str(error):
                return
            raise
        if not self.fabric.is_global_zero:
            return
        if future is None:
            self.findings.add("saved", step)
        else:
            future.add_done_callback(lambda done: done.exception() or self.findings.add("saved", step))

    def _endless_batches(self):
        while True:
            yield from self.loader

    def train(self, steps, save_every=2):
        for batch in itertools.islice(self.batches, steps):
            self.optimizer.zero_grad()
            loss = _loss(self.model, batch)
            self.fabric.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.state["step"] += 1
            self.fabric.log("loss", loss, self.step)
            if save_every and self.step % save_every == 0:
                self.checkpoint()
