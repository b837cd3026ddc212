"""Three forked ranks: the attributes, the collectives, and what launch() returns."""

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader


def talk(fabric, offset):
    rank = fabric.global_rank
    x = torch.tensor([1.0, 2.0]) * (rank + offset)
    source = x.clone().requires_grad_()
    (fabric.all_gather(source, sync_grads=True) * rank).sum().backward()
    in_place = x.clone()
    fabric.all_reduce(in_place, reduce_op="sum")
    with fabric.rank_zero_first():
        pass
    fabric.barrier("ready")
    numbers = fabric.setup_dataloaders(DataLoader(range(12), batch_size=2))
    result = {
        "place": fabric.all_gather(torch.tensor([rank, fabric.local_rank, fabric.node_rank, fabric.world_size])),
        "device": [str(fabric.device), str(fabric.strategy.root_device), fabric.is_global_zero],
        "broadcast": fabric.broadcast({"from": rank, "text": "hello"}, src=2),
        "mean": fabric.all_reduce({"x": x.clone(), "nested": [x + 1]}),
        "max": fabric.all_reduce(x.clone(), reduce_op=torch.distributed.ReduceOp.MAX),
        "in_place": in_place,
        "stacked": fabric.all_gather({"x": x}),
        "gradient": source.grad,
        "strategy": [fabric.strategy.broadcast(rank), fabric.strategy.all_reduce(x.clone(), reduce_op="sum")],
        "integer type": str(fabric.all_gather(rank).dtype),
        "integer mean": fabric.all_reduce(torch.tensor(rank**2)).item(),
        "first batch": next(iter(numbers)).tolist(),
    }
    if fabric.is_global_zero:
        torch.save(result, "result.pt")
    return rank + offset


assert Fabric(accelerator="cpu", devices=3, strategy="ddp_fork").launch(talk, offset=1) == 1
