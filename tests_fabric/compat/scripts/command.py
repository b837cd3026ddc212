"""Under `fabric run`, with options after the script: no launch(), TensorBoard, and an argument of the script's own."""

import sys

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

fabric = Fabric(loggers=TensorBoardLogger("logs", name="toy", version="first", sub_dir="fit"))
fabric.seed_everything(fabric.global_rank)
model = torch.nn.Linear(3, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
fabric.logger.log_hyperparams({"lr": 0.1})
for step in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 3)).square().mean()
    fabric.backward(loss)
    optimizer.step()
    fabric.log("loss", loss, step)
fabric.logger.finalize("success")

if fabric.is_global_zero:
    events = EventAccumulator(fabric.logger.log_dir).Reload()
    scalars = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    facts = [sys.argv[1:], fabric.world_size, fabric.logger.log_dir]
    torch.save({"weights": dict(model.state_dict()), "scalars": scalars, "facts": facts}, "result.pt")
