"""One process: five precisions, two optimizers, a marked method, raw weights and the helpers."""

import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.fabric.utilities import ThroughputMonitor, measure_flops, move_data_to_device, suggested_max_num_workers
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        x = self.body(x)
        self.computed_in = str(x.dtype)
        return {"out": self.head(x.relu())}

    def score(self, x):
        return self(x)["out"].square().mean()


result = {}
for precision in ("32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed"):
    fabric = Fabric(accelerator="cpu", devices=1, precision=precision)
    fabric.seed_everything(0, workers=None)
    with fabric.init_module(empty_init=False):
        model = fabric.setup_module(Model())
    model.mark_forward_method("score")
    optimizers = fabric.setup_optimizers(
        *(torch.optim.SGD(part.parameters(), 0.1) for part in (model.body, model.head))
    )
    with fabric.init_tensor():
        x = fabric.to_device(torch.randn(5, 4))
    for _ in range(3):
        fabric.backward(model(x)["out"].square().mean(), model=model)
        for optimizer in optimizers:
            fabric.clip_gradients(model, optimizer, clip_val=0.05)
            optimizer.step()
            optimizer.zero_grad()
    with fabric.autocast():
        product = x @ x.T
    facts = [fabric.strategy.precision.precision, str(model.device), isinstance(optimizers[0], torch.optim.SGD)]
    output = model(x)["out"]
    if precision == "64-true":
        result["64-true output"], output = str(output.dtype), output.float()
    result[precision] = [output, model.computed_in, dict(model.module.state_dict()), product, facts]
    if precision == "bf16-mixed":
        model.score(x)
        result["marked method"] = model.computed_in
result["16-mixed"] = result["16-mixed"][1]

fabric = Fabric(accelerator=CPUAccelerator())
model, twin = Model(), Model()
torch.save(model.state_dict(), "raw.pt")
fabric.load_raw("raw.pt", twin)
fabric.save("extra.ckpt", {"model": model, "note": "kept"})
result["loaded"] = [twin.head.weight.detach(), fabric.load("extra.ckpt", {"model": twin})]
result["alone"] = [fabric.all_gather(torch.ones(2)), fabric.all_reduce(torch.ones(2)), fabric.broadcast("x")]

with torch.device("meta"):
    model, x = Model(), torch.ones(5, 4)
flops = measure_flops(model, lambda: model(x), lambda output: output["out"].sum())
monitor = ThroughputMonitor(fabric, window_size=3)
for step in range(1, 6):
    monitor.update(time=step / 2, batches=step, samples=5 * step, lengths=20 * step, flops=flops)
rates = monitor.compute_and_log(step=5)
result["rates"] = {name: float(value) for name, value in rates.items() if name.startswith("device") or "_" not in name}
moved = move_data_to_device({"x": [torch.ones(1)]}, torch.device("meta"))
result["helpers"] = [flops, moved["x"][0].is_meta, suggested_max_num_workers(1), CUDAAccelerator.is_available()]
torch.save(result, "result.pt")
