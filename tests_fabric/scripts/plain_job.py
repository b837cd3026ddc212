"""A textbook job up to its first save. Rank 0 prints, as JSON, what fabric has loaded and left in the process."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.data import DataLoader, TensorDataset

from fabric import Fabric

strategy = sys.argv[1]
left = set()


def is_ours(function):
    return getattr(function, "__module__", type(function).__module__).split(".")[0] == "fabric"


def look(when):
    """Note anything process-wide of fabric's that the script's own code would now run under."""
    found = {
        "a finder": [*sys.meta_path, *sys.path_hooks],
        "a function mode": torch.overrides._get_current_function_mode_stack(),
        "a dispatch mode": torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        "a trace function": [sys.gettrace(), sys.getprofile()],
    }
    for owner in (module_hooks, optimizer_hooks):
        found |= {name: list(hooks.values()) for name, hooks in vars(owner).items() if name.endswith("_hooks")}
    left.update(f"{kind} after {when}" for kind, items in found.items() if any(map(is_ours, items)))


def record_kernels(register):
    def recording(library, operator, function, *args, **kwargs):
        if is_ours(function) and library.ns != "fabric":
            left.add(f"a kernel for {operator}")
        return register(library, operator, function, *args, **kwargs)

    return recording


torch.library.Library.impl = record_kernels(torch.library.Library.impl)

fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
fabric.seed_everything(0)
look("launch")
with fabric.init_module(empty_init=strategy == "fsdp"):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
look("init_module")
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
data = TensorDataset(torch.randn(35, 4), torch.randn(35, 1))
loader = fabric.setup_dataloaders(DataLoader(data, batch_size=4, shuffle=True))
look("setup")
for x, y in loader:
    look("a batch")
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    look("forward")
    list(model.parameters())
    look("parameters()")
    fabric.backward(loss)
    look("backward")
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    look("step")
fabric.all_reduce(loss.detach())
fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "loader": loader})
look("save")

modules = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "fabric"}
lines = {name: len(Path(module.__file__).read_text().splitlines()) for name, module in modules.items()}
fabric.print(json.dumps({"left": sorted(left), "lines": lines}))
