"""FSDP on CPU ranks beside `fully_shard` by hand, and the memory and set-up time of each strategy.

A GPU's step is bound by the host when there are many tensors, so a deep, narrow GPT stands in for a large one. AdamW
is fused, which suits DTensors best. Accelerate has no FSDP on the CPU; Lightning's is its `ModelParallelStrategy`.
"""

import gc
import resource
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.timing import LIGHTNING, OURS, PEERS, RAW, Row, interleave, on_ranks, show_time
from fabric import Fabric
from fabric.strategies import DDPStrategy, FSDPStrategy, ZeROStrategy
from tests_fabric.helpers.gpt import GPT, VOCABULARY, llama

STRATEGIES = {"DDP": DDPStrategy, "ZeRO": ZeROStrategy, "FSDP": FSDPStrategy}
BY_HAND = "`fully_shard`"
Step = Callable[[], None]


@dataclass(frozen=True)
class Work:
    """One step of a GPT. With several micro-batches, it also clips."""

    name: str
    width: int = 32
    layers: int = 25
    precision: str = "32-true"
    micro_batches: int = 1
    fused: bool = True
    rounds: int = 7

    @property
    def dtype(self) -> torch.dtype | None:
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return GPT(self.width, heads=4, kv_heads=4, layers=self.layers, length=16)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=self.fused)

    def step(self, forward: Callable[..., Tensor], backward: Callable[[Tensor], None], finish: Step) -> Step:
        tokens, positions = torch.randint(VOCABULARY, (2, 16)), torch.arange(16)

        def step() -> None:
            for _ in range(self.micro_batches):
                backward(F.cross_entropy(forward(tokens, positions).float().flatten(0, 1), tokens.flatten()))
            finish()

        return step


SMALL = Work("a step under fsdp, 300 small tensors")
ON_TWO_RANKS = [
    SMALL,
    Work("a step under fsdp, 12M parameters", width=512, layers=6),
    Work("a step under fsdp, 300 small tensors, default AdamW", fused=False, rounds=3),
    Work("a step under fsdp in bf16, 300 small tensors", precision="bf16-mixed", rounds=3),
    Work("a step under fsdp in fp16, 300 small tensors", precision="16-mixed", rounds=3),
    Work("two micro-batches and clipping under fsdp, 300 small tensors", micro_batches=2, rounds=3),
]
ON_THREE_RANKS = [replace(SMALL, name=f"{SMALL.name}, 3 ranks", rounds=3)]


def shard(model: nn.Module, blocks: Iterable[nn.Module], dtype: torch.dtype | None = None) -> nn.Module:
    for module in (*blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return model


def step_by_hand(work: Work) -> Step:
    """In 16 bits FSDP's own policy casts the weights, with no autocast, which is the least work that torch can do."""
    model = work.model()
    optimizer = work.optimizer(shard(model, model.blocks, work.dtype))
    scaler = torch.amp.GradScaler("cpu", init_scale=2**8, enabled=work.dtype == torch.float16)

    def finish() -> None:
        if work.micro_batches > 1:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return work.step(model, lambda loss: scaler.scale(loss).backward(), finish)


def step_through(fabric: Any, work: Work) -> Step:
    """`fabric` is ours or Lightning's."""
    model = fabric.setup(work.model())
    optimizer = fabric.setup_optimizers(work.optimizer(model))

    def finish() -> None:
        if work.micro_batches > 1:
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()

    return work.step(model, fabric.backward, finish)


def lightning_fsdp(ranks: int, parallelize: Callable[[nn.Module], nn.Module], precision: str = "32-true") -> Any:
    import lightning.fabric

    strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda model, _: parallelize(model), ranks, 1)
    other = lightning.fabric.Fabric(accelerator="cpu", devices=ranks, strategy=strategy, precision=precision)
    other.launch()
    return other


def step_row(fabric: Fabric, work: Work) -> Row:
    ours = Fabric(accelerator="cpu", devices=fabric.world_size, strategy="fsdp", precision=work.precision)
    ours.launch()
    steps = {RAW: step_by_hand(work), OURS: step_through(ours, work)}
    if LIGHTNING in PEERS and work.dtype != torch.float16:  # which it does not offer with this strategy
        other = lightning_fsdp(fabric.world_size, lambda model: shard(model, model.blocks, work.dtype), work.precision)
        steps[LIGHTNING] = step_through(other, work)
    return Row(work.name, BY_HAND, *interleave(steps, work.rounds, between=fabric.barrier))


def generate_row(fabric: Fabric) -> Row:
    def build() -> Any:
        return llama(hidden_size=192, intermediate_size=512, head_dim=16, num_hidden_layers=4).eval()

    def generate(model: Any) -> None:
        model.generate(torch.ones(2, 8, dtype=torch.long), min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    def generate_gathered() -> None:
        with fabric.full_parameters(ours):
            generate(ours)

    def shard_llama(model: Any) -> nn.Module:
        return shard(model, model.model.layers)

    ours = fabric.setup(build())
    calls = {RAW: partial(generate, shard_llama(build())), OURS: generate_gathered}
    if LIGHTNING in PEERS:
        theirs = lightning_fsdp(fabric.world_size, shard_llama).setup(build())
        theirs.mark_forward_method("generate")
        calls[LIGHTNING] = partial(generate, theirs)
    work = "`generate` of 16 tokens under fsdp, inside `full_parameters`"
    return Row(work, BY_HAND, *interleave(calls, rounds=5, between=fabric.barrier))


def rows_on_ranks(fabric: Fabric) -> list[Row]:
    if fabric.world_size == 3:
        return [step_row(fabric, work) for work in ON_THREE_RANKS]
    return [*(step_row(fabric, work) for work in ON_TWO_RANKS), generate_row(fabric)]


def rows() -> list[Row]:
    return [row for ranks in (2, 3) for row in on_ranks(ranks, rows_on_ranks, strategy=FSDPStrategy)]


# Memory, ZeRO and set-up


def linear_layers(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def linear_step(model: nn.Module, optimizer: Any, backward: Callable[[Tensor], None], width: int) -> Step:
    data = torch.randn(8, width)

    def step() -> None:
        optimizer.zero_grad()
        backward(model(data).square().mean())
        optimizer.step()

    return step


def local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes for tensor in tensors)


def memory(fabric: Fabric) -> list[int]:
    """For 100M parameters, the most bytes of any rank: in optimizer state, in all training state, and at the peak."""
    with fabric.init_module(empty_init=True):
        model = linear_layers(24, 2048)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    step = linear_step(model, optimizer, fabric.backward, 2048)
    for _ in range(3):
        step()
    state = local_bytes(value for values in optimizer.state.values() for value in values.values())
    total = state + local_bytes(model.parameters()) + local_bytes(parameter.grad for parameter in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [int(value) for value in fabric.all_reduce([state, total, peak], reduce_op="max")]


def zero_against_torch(fabric: Fabric) -> tuple[float, float]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    theirs, ours = nn.parallel.DistributedDataParallel(linear_layers(12, 1024)), linear_layers(12, 1024)
    optimizer = ZeroRedundancyOptimizer(theirs.parameters(), torch.optim.AdamW)
    steps = {
        RAW: linear_step(theirs, optimizer, Tensor.backward, 1024),
        OURS: linear_step(*fabric.setup(ours, torch.optim.AdamW(ours.parameters())), fabric.backward, 1024),
    }
    seconds, ratios = interleave(steps, rounds=5, between=fabric.barrier)
    return seconds, ratios[OURS]


def set_up_times(fabric: Fabric) -> tuple[float, float]:
    """The seconds that 200 tensors take, and the ratio of 2,000 to that."""
    built: dict[int, tuple[nn.Module, torch.optim.Optimizer]] = {}

    def build_both() -> None:
        for tensors in (200, 2000):
            model = linear_layers(tensors // 2, 16)
            built[tensors] = model, torch.optim.AdamW(model.parameters())
        gc.collect()  # the last turn's models must not be freed in the time of the next
        fabric.barrier()

    sizes = {RAW: lambda: fabric.setup(*built[200]), OURS: lambda: fabric.setup(*built[2000])}
    seconds, ratios = interleave(sizes, rounds=2, between=build_both)
    return seconds, ratios[OURS]


def figures_of_strategy(fabric: Fabric) -> dict[str, Any]:
    figures = {"memory": memory(fabric), "set-up": set_up_times(fabric)}  # the peak first, since it never falls
    return figures | {"step": zero_against_torch(fabric)} if isinstance(fabric.strategy, ZeROStrategy) else figures


def measure() -> list[tuple[str, str]]:
    figures = {name: on_ranks(2, figures_of_strategy, strategy=kind) for name, kind in STRATEGIES.items()}
    lines = []
    for index, what in enumerate(("optimizer state", "parameters, gradients and optimizer state", "peak memory")):
        ddp = figures["DDP"]["memory"][index]
        shares = ", ".join(f"{name} {figures[name]['memory'][index] / ddp:.2f}" for name in ("ZeRO", "FSDP"))
        lines.append((f"{what} of a rank, over DDP's {ddp / 2**20:.0f} MiB", shares))
    seconds, ratio = figures["ZeRO"]["step"]
    lines.append((f"ZeRO step, over torch's parts used by hand ({show_time(seconds)})", f"{ratio:.2f}"))
    for name in STRATEGIES:
        seconds, ratio = figures[name]["set-up"]
        lines.append((f"{name} set-up of 2,000 parameter tensors, over 200 ({show_time(seconds)})", f"{ratio:.1f}"))
    return lines


if __name__ == "__main__":
    for row in rows():
        print(row, flush=True)
    for label, figure in measure():
        print(f"{label}: {figure}")
