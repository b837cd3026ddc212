"""A training step on CUDA GPUs, as a ratio to raw torch: `python -m benchmarks.gpu`. It runs from a bare checkout.

A small GPT is stepped in bf16-mixed under single, ddp and fsdp, by raw torch, fabric, Lightning Fabric and Accelerate.
They take turns in the same processes, so each ratio comes from one run. ddp and fsdp use every visible GPU. Then comes
an image model fed from a host loader, which shows what prefetching saves.

Each row has new processes, and is printed as soon as it is measured. One that fails is tried again with fewer peers.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader

from benchmarks.gpu_models import GPT, Block, ConvNet, Images
from benchmarks.timing import ACCELERATE, LIGHTNING, OURS, PEERS, RAW, Row, interleave
from fabric import Fabric
from fabric.strategies import DDPStrategy, FSDPStrategy

Figures = list[tuple[str, str]]
Measured = tuple[Row, Figures]
TIMEOUT = timedelta(minutes=2)
"""For a collective. A peer that fails on one rank must not hold the others for long."""


@dataclass(frozen=True)
class Size:
    """How much work is timed."""

    layers: int = 8
    width: int = 512
    vocabulary: int = 8192
    length: int = 512
    batch_size: int = 32
    image_side: int = 224
    steps: int = 10
    rounds: int = 20
    compiled_too: bool = True


TINY = Size(2, 64, vocabulary=32, length=8, batch_size=2, image_side=16, steps=2, rounds=2, compiled_too=False)


@dataclass
class Trainer:
    """A model and its optimizer, as one library has set them up."""

    model: Any
    optimizer: Any
    backward: Callable[[torch.Tensor], None]
    forward_context: Callable[[], Any] = contextlib.nullcontext

    def train(self, batches: Iterable[Any]) -> None:
        for inputs, targets in batches:
            with self.forward_context():
                loss = self.model(inputs, targets)
            self.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        torch.cuda.synchronize()


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def with_raw_torch(model: nn.Module, strategy: str, fabric: Fabric) -> Trainer:
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model, [fabric.device])
    elif strategy == "fsdp":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
        for module in (*model.blocks, model):
            fully_shard(module, mp_policy=policy)
    return Trainer(model, adamw(model), torch.Tensor.backward, lambda: torch.autocast("cuda", torch.bfloat16))


def with_fabric(model: nn.Module, strategy: str, fabric: Fabric) -> Trainer:
    return Trainer(*fabric.setup(model, adamw(model)), fabric.backward)


def with_lightning(model: nn.Module, strategy: str, fabric: Fabric) -> Trainer:
    import lightning.fabric

    options: Any = {"single": "auto", "ddp": "ddp"}.get(strategy)
    if strategy == "fsdp":
        options = lightning.fabric.strategies.FSDPStrategy(auto_wrap_policy={Block})
    peer = lightning.fabric.Fabric(
        accelerator="cuda", devices=fabric.world_size, strategy=options, precision="bf16-mixed"
    )
    peer.launch()  # it joins the process group that this rank already has
    model = peer.setup_module(model)
    return Trainer(model, peer.setup_optimizers(adamw(model)), peer.backward)


def with_accelerate(model: nn.Module, strategy: str, fabric: Fabric) -> Trainer:
    import accelerate

    plugin = None
    if strategy == "fsdp":
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=[Block.__name__],
            reshard_after_forward=True,
        )
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    peer = accelerate.Accelerator(mixed_precision="bf16", fsdp_plugin=plugin)
    return Trainer(*peer.prepare(model, adamw(model)), peer.backward)


SET_UP = {RAW: with_raw_torch, OURS: with_fabric, LIGHTNING: with_lightning, ACCELERATE: with_accelerate}


def peak_growth(run: Callable[[], None]) -> int:
    """The most bytes that `run` holds on the GPU at once, beyond the weights and optimizer state."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def gpt_step(fabric: Fabric, strategy: str, size: Size, peers: Sequence[str], compiled: bool = False) -> Measured:
    """Time every library's step on this rank, and compare the memory that fabric's needs with raw torch's."""
    tokens = torch.randint(size.vocabulary, (2, size.batch_size, size.length), device=fabric.device)
    batches = [tuple(tokens)] * size.steps
    loops = {}
    for name in (RAW, OURS, *peers):
        torch.manual_seed(0)
        model = GPT(size.layers, size.width, size.vocabulary, size.length).to(fabric.device)
        if compiled:
            model.compile()
        trainer = SET_UP[name](model, strategy, fabric)
        loops[name] = lambda trainer=trainer: trainer.train(batches)
    seconds, ratios = interleave(loops, size.rounds, between=fabric.barrier)
    memory = peak_growth(loops[OURS]) / peak_growth(loops[RAW])

    mode = "compiled" if compiled else "eager"
    work = f"GPT step, {strategy}, {mode}, {fabric.world_size} x {torch.cuda.get_device_name()}"
    row = Row(work, "raw torch", seconds / size.steps, ratios)
    return row, [(f"{work}: memory that a step adds, over raw torch's", f"{memory:.3f}")]


def image_step(fabric: Fabric, size: Size) -> Measured:
    images = Images(batches=4 * size.steps, batch_size=2 * size.batch_size, side=size.image_side)
    options = {"batch_size": None, "num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    raw_loader = DataLoader(images, **options)
    our_loader = fabric.setup_dataloader(DataLoader(images, **options))
    raw = with_raw_torch(ConvNet().to(fabric.device), "single", fabric)
    ours = with_fabric(ConvNet().to(fabric.device), "single", fabric)
    loops = {
        RAW: lambda: raw.train((x.to(fabric.device), y.to(fabric.device)) for x, y in raw_loader),
        OURS: lambda: ours.train(our_loader),
    }
    seconds, ratios = interleave(loops, size.rounds // 2)
    work = "step of an image model fed from a host loader"
    return Row(work, "raw loop with plain .to(device)", seconds / len(images), ratios), []


def on_one_gpu(step: Callable[..., Measured], *args: Any) -> Measured:
    """`step(fabric, *args)` in a new process with no process group, so that its error spoils no later row."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_one_device, step, *args).result()


def _with_one_device(step: Callable[..., Measured], *args: Any) -> Measured:
    return step(Fabric(accelerator="cuda", devices=1, precision="bf16-mixed"), *args)


def on_all_gpus(name: str, size: Size, peers: Sequence[str]) -> Measured:
    options: dict[str, Any] = {"start_method": "spawn", "timeout": TIMEOUT}
    if name == "ddp":
        strategy: Any = DDPStrategy(**options)
    else:
        dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.bfloat16}
        strategy = FSDPStrategy(auto_wrap_policy={Block}, **dtypes, **options)
    fabric = Fabric(accelerator="cuda", devices=-1, strategy=strategy, precision="bf16-mixed")
    return fabric.launch(gpt_step, name, size, peers)


def with_most_peers(work: str, step: Callable[[Sequence[str]], Measured], peers: Sequence[str]) -> Measured | None:
    """Measure with all the peers or, if that fails, with as many as possible. Print the result, and each failure."""
    for count in range(len(peers), -1, -1):
        for chosen in itertools.combinations(peers, count):
            try:
                row, figures = step(chosen)
            except Exception as error:
                traceback.print_exc()
                print(f"{work}: FAILED with {' and '.join(chosen) or 'no peer'}: {error!r}", flush=True)
                continue
            print(row, *(f"{label}: {figure}" for label, figure in figures), sep="\n", flush=True)
            return row, figures
    return None


def measure_each(size: Size) -> Iterator[Measured | None]:
    """Each row, or None for one that fails even without peers. The compiled one takes longest, and so is last."""
    yield with_most_peers("single", partial(on_one_gpu, gpt_step, "single", size), PEERS)
    for name in ("ddp", "fsdp"):
        yield with_most_peers(name, partial(on_all_gpus, name, size), PEERS)
    yield with_most_peers("image model", lambda peers: on_one_gpu(image_step, size), [])
    if size.compiled_too:
        yield with_most_peers("compiled", partial(on_one_gpu, partial(gpt_step, compiled=True), "single", size), PEERS)


def measure() -> tuple[list[Row], Figures]:
    """Return the rows of times, and the figures of memory. Both are empty on a machine with no GPU."""
    results = list(filter(None, measure_each(Size()))) if torch.cuda.device_count() else []
    return [row for row, _ in results], [figure for _, figures in results for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs; the figures mean nothing")
    size = TINY if parser.parse_args().tiny else Size()
    if not torch.cuda.device_count():
        parser.exit(1, "There is no CUDA GPU here.\n")
    for name in (LIGHTNING, ACCELERATE):
        if name not in PEERS:
            print(f"{name}: not installed", flush=True)
    if missing := list(measure_each(size)).count(None):
        parser.exit(1, f"{missing} row(s) could not be measured.\n")


if __name__ == "__main__":
    main()
