"""One GPT step through fabric, and the same step from torch's parts used by hand, with what each costs on a GPU.

`python -m tests_fabric.gpusim -m tests_fabric.helpers.by_hand` prints the table of docs/performance.md.
"""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.helpers.costs import collectives, device_memory, host_waits
from tests_fabric.helpers.harness import Job

WIDTH, LAYERS, VOCABULARY, LENGTH = 96, 6, 60, 12
DTYPES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@dataclass(frozen=True)
class Setting:
    strategy: str
    precision: str = "32-true"
    checkpointing: bool = False
    ranks: int = 2

    def __str__(self):
        words = [self.strategy, self.precision, f"{self.ranks} GPUs"]
        return ", ".join(words + (["activation checkpointing"] if self.checkpointing else []))

    def measure(self):
        """For each rank, the `Costs` by hand and through fabric."""
        strategies = {"ddp": DDPStrategy, "zero": ZeROStrategy, "fsdp": FSDPStrategy}
        return Job(strategies[self.strategy], self.ranks, "cuda").run(_both, self, precision=self.precision)


SETTINGS = [
    Setting("ddp"),
    Setting("ddp", "16-mixed", checkpointing=True, ranks=3),
    Setting("zero", "bf16-mixed", ranks=3),
    Setting("zero", "16-mixed", checkpointing=True),
    Setting("fsdp", ranks=3),
    Setting("fsdp", "bf16-mixed", ranks=3),
    Setting("fsdp", "16-mixed", checkpointing=True),
]


@dataclass
class Costs:
    training_peak: int
    evaluation_peak: int
    bytes_sent: int
    waits: list


def _model(setting):
    torch.manual_seed(0)
    model = GPT()
    for layer in model.layers:
        if setting.checkpointing:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


def _loss(logits, tokens):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.flatten())


def _through_fabric(fabric, setting, tokens):
    model = fabric.setup(_model(setting))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), fused=True))

    def step():
        fabric.backward(_loss(model(tokens), tokens))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step, lambda: _loss(model(tokens), tokens)


def _by_hand(fabric, setting, tokens):
    model, dtype = _model(setting), DTYPES[setting.precision]
    if setting.strategy == "fsdp":
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)  # as in torchtitan
        for module in (*model.layers, model):
            fully_shard(module, mesh=fabric.strategy.device_mesh, mp_policy=policy)
    else:
        model = nn.parallel.DistributedDataParallel(model.to(fabric.device))
    if setting.strategy == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", enabled=dtype == torch.float16)

    def forward():
        with torch.autocast("cuda", dtype) if dtype else nullcontext():
            logits = model(tokens)
        return _loss(logits, tokens)

    def step():
        scaler.scale(forward()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step, forward


def _costs(build, fabric, setting):
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0)).to(fabric.device)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    step, forward = build(fabric, setting, tokens)
    for _ in range(2):  # stock DDP regroups its buckets in the second
        step()
    with device_memory() as training, collectives() as calls, host_waits() as waits:
        step()
    with device_memory() as evaluation, torch.no_grad():
        forward()
    return Costs(training.peak - before, evaluation.peak - before, sum(call.nbytes for call in calls), waits)


def _both(fabric, setting):
    return _costs(_by_hand, fabric, setting), _costs(_through_fabric, fabric, setting)


def ratio(results, name):
    """The most that any rank needs through fabric, over the most that any needs by hand."""
    by_hand, ours = (max(getattr(costs, name) for costs in side) for side in zip(*results, strict=True))
    return ours / by_hand


def main():
    print("| setting | training peak | evaluation peak | bytes sent | host waits (by hand) |\n" + "| --- " * 5 + "|")
    for setting in SETTINGS:
        results = setting.measure()
        ratios = [f"{ratio(results, name):.2f}" for name in ("training_peak", "evaluation_peak", "bytes_sent")]
        by_hand, ours = (len(costs.waits) for costs in results[0])
        print(f"| {setting} | {' | '.join(ratios)} | {ours} ({by_hand}) |", flush=True)


if __name__ == "__main__":
    from tests_fabric.helpers import by_hand  # under the name by which the ranks can import it

    by_hand.main()
