"""Steps under `MeshStrategy`, over those of the same mesh built by hand from torch's styles, FSDP2 and all-to-all.

A GPU's step is bound by the host when there are many tensors, so a deep, narrow model stands in for a large one.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.timing import OURS, RAW, Row, interleave, on_ranks
from fabric import Fabric
from fabric.strategies import FSDPStrategy, MeshStrategy
from tests_fabric.helpers.gpt import PLAN, gpt, logits_of, loss_of
from tests_fabric.helpers.mesh_by_hand import by_hand, through_fabric

DEEP = {"width": 64, "heads": 8, "kv_heads": 4, "layers": 25, "length": 32}
WIDE = {"width": 256, "heads": 8, "kv_heads": 4, "layers": 4, "length": 512}
TORCHS_STYLES = "torch's parallel styles"


def mesh_step(fabric: Fabric, sizes: dict[str, int], rounds: int) -> tuple[float, dict[str, float]]:
    steps = {RAW: by_hand(fabric, sizes), OURS: through_fabric(fabric, sizes)}
    return interleave(steps, rounds, between=fabric.barrier)


def optimizer_step(fabric: Fabric) -> tuple[float, dict[str, float]]:
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {pattern: styles[name]() for pattern, name in PLAN.items()}
    models = {RAW: parallelize_module(gpt(**DEEP), fabric.strategy.device_mesh["tensor"], plan)}
    models[OURS] = fabric.setup(gpt(**DEEP))
    optimizers = {name: torch.optim.AdamW(model.parameters(), fused=True) for name, model in models.items()}
    fabric.setup_optimizers(optimizers[OURS])
    tokens = torch.zeros(2, 8, dtype=torch.long)

    def give_gradients() -> None:
        for name, backward in ((RAW, torch.Tensor.backward), (OURS, fabric.backward)):
            optimizers[name].zero_grad()
            backward(loss_of(logits_of(models[name], tokens, tokens), tokens))
        fabric.barrier()

    steps = {RAW: implicit_replication()(optimizers[RAW].step), OURS: optimizers[OURS].step}
    return interleave(steps, rounds=7, between=give_gradients)


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_optimizer_step(fabric: Fabric) -> tuple[float, dict[str, float]]:
    """Each round has shapes of its own, since torch remembers the shardings that it has worked out."""
    times = []
    for width in (16, 20, 24):
        model = fabric.setup(nn.Sequential(*(nn.Linear(width, width) for _ in range(300))))
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), fused=True))
        fabric.backward(model(torch.ones(1, width)).sum())
        shards = [parameter.to_local().detach().clone() for parameter in model.parameters()]
        for shard in shards:
            shard.grad = torch.ones_like(shard)
        times.append((seconds_of(torch.optim.AdamW(shards, fused=True).step), seconds_of(optimizer.step)))
    return statistics.median(raw for raw, _ in times), {OURS: statistics.median(ours / raw for raw, ours in times)}


def rows() -> list[Row]:
    tensor, context = partial(MeshStrategy, tensor=2), partial(MeshStrategy, context=2)
    both = partial(MeshStrategy, shard=2, tensor=2)
    return [
        Row(
            "a step under `tensor=2`, 300 small tensors",
            TORCHS_STYLES,
            *on_ranks(2, mesh_step, DEEP, 9, strategy=tensor),
        ),
        Row("the optimizer's step there, fused AdamW", TORCHS_STYLES, *on_ranks(2, optimizer_step, strategy=tensor)),
        Row(
            "the first optimizer step on 600 shards",
            "AdamW on local tensors",
            *on_ranks(2, first_optimizer_step, strategy=FSDPStrategy),
        ),
        Row(
            "a step under `tensor=2`, width 256 and 1,024 tokens",
            TORCHS_STYLES,
            *on_ranks(2, mesh_step, WIDE, 7, strategy=tensor),
        ),
        Row(
            "the same under `context=2`",
            "FSDP2 and all-to-all",
            *on_ranks(2, mesh_step, WIDE, 7, strategy=context),
        ),
        Row(
            "300 small tensors under `shard=2,tensor=2`, 4 ranks",
            "FSDP2 and torch's styles",
            *on_ranks(4, mesh_step, DEEP, 5, strategy=both),
        ),
    ]


if __name__ == "__main__":
    print(*rows(), sep="\n")
