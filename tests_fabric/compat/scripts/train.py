"""Two ranks from launch(): accumulation, clipping, a scheduler, callbacks, logging and a checkpoint."""

import csv

import torch
from lightning.fabric import Fabric, is_wrapped, seed_everything
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import AttributeDict, rank_zero_only
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Counter:
    def __init__(self):
        self.calls = []

    def on_after_setup(self, fabric, module):
        self.calls.append(is_wrapped(module))

    def on_after_optimizer_step(self, strategy, optimizer):
        self.calls.append("step")

    def on_epoch_end(self, epoch):
        self.calls.append(epoch)


counter = Counter()
strategy = DDPStrategy(process_group_backend="gloo", find_unused_parameters=True)
logger = CSVLogger("logs", name="toy", prefix="train", flush_logs_every_n_steps=3)
fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, callbacks=[counter], loggers=logger)
fabric.launch()
seed_everything(3, workers=True)

with fabric.init_module():
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
# A whole global batch goes into each step, so it does not matter which rank gets which of its samples.
loader = fabric.setup_dataloaders(DataLoader(TensorDataset(torch.randn(48, 6), torch.randint(3, (48,))), batch_size=4))
state = AttributeDict(model=model, optimizer=optimizer, scheduler=scheduler, step=0)

norms = []
for epoch in range(2):
    for index, (x, y) in enumerate(loader):
        accumulating = index % 2 == 0
        with fabric.no_backward_sync(model, enabled=accumulating):
            loss = nn.functional.cross_entropy(model(x), y)
            fabric.backward(loss / 2)
        if not accumulating:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state.step += 1
            fabric.log_dict({"loss": fabric.all_reduce(loss.detach()), "epoch": epoch}, step=state.step)
    fabric.call("on_epoch_end", epoch=epoch)

fabric.save("last.ckpt", state)
fabric.save("biases.ckpt", {"model": model.state_dict()}, filter={"model": lambda name, value: "bias" in name})
state.step = 0
fabric.load("last.ckpt", state)
fabric.logger.finalize("success")


@rank_zero_only
def report():
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]
    saved = torch.load("last.ckpt")
    result = {
        "weights": dict(model.state_dict()),
        "saved": {key: saved[key] for key in state},
        "filtered": dict(torch.load("biases.ckpt")["model"]),
        "log": [logger.log_dir, logger.name, logger.version, logger.root_dir, rows],
        "rest": [norms, state.step, len(loader), loader.batch_size, counter.calls],
    }
    torch.save(result, "result.pt")


report()
