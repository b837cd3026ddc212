"""The time of a training step: in one process with its loader, under DDP, and with micro-batches. And set-up."""

import gc
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.timing import ACCELERATE, OURS, PEERS, RAW, Row, interleave, on_ranks, peer
from fabric import Fabric


def loop(
    library: Any, model: nn.Module, batches: Iterable[Any], wrap: Callable[[nn.Module], nn.Module] | None = None
) -> Callable[[], None]:
    """Return a function that trains on `batches` once. `library` is a Fabric, an Accelerator, or None for raw torch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if library is None:
        model = wrap(model) if wrap else model
        backward = torch.Tensor.backward
    elif hasattr(library, "prepare"):
        model, optimizer, batches = library.prepare(model, optimizer, batches)
        backward = library.backward
    else:
        model, optimizer = library.setup(model, optimizer)
        backward = library.backward
        if isinstance(batches, DataLoader):
            batches = library.setup_dataloaders(batches)

    def run() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()

    return run


def overhead() -> list[Row]:
    torch.set_num_threads(1)
    steps = 128
    data = TensorDataset(torch.randn(8 * steps, 32), torch.randint(10, (8 * steps,)))
    libraries = {RAW: None, OURS: Fabric(accelerator="cpu", devices=1)} | {name: peer(name) for name in PEERS}
    libraries["measuring"] = Fabric(accelerator="cpu", devices=1)
    libraries["measuring"].report()
    loops = {
        name: loop(
            library, nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), DataLoader(data, 8, shuffle=True)
        )
        for name, library in libraries.items()
    }
    seconds, ratios = interleave(loops, rounds=120)
    measuring = {OURS: ratios.pop("measuring")}
    return [
        Row("step of a 32-64-10 MLP with its loader, 1 process", "raw loop", seconds / steps, ratios),
        Row("the same, once report() has been called", "raw loop", seconds / steps, measuring),
    ]


def mlp(width: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Flatten())


def ddp(fabric: Fabric) -> list[Row]:
    libraries = {RAW: None, OURS: fabric} | {name: peer(name, 2) for name in PEERS}
    cases = [
        ("DDP step, 4 layers of width 128", partial(mlp, 128), (32, 128), 20, 40),
        ("DDP step, 4 layers of width 1024", partial(mlp, 1024), (32, 1024), 4, 30),
        ("DDP step, 4-layer transformer", transformer, (8, 128, 256), 1, 30),
    ]
    found = []
    for work, make, shape, steps, rounds in cases:
        batches = [(torch.randn(shape), torch.randint(10, shape[:1]))] * steps
        loops = {
            name: loop(library, make(), batches, nn.parallel.DistributedDataParallel)
            for name, library in libraries.items()
        }
        seconds, ratios = interleave(loops, rounds, between=fabric.barrier)
        found.append(Row(work, "raw DDP on gloo", seconds / steps, ratios))
    assert ACCELERATE not in libraries or libraries[ACCELERATE].num_processes == 2
    return found


def narrow(tensors: int) -> nn.Module:
    """A model with many small tensors, whose step is bound by the host, as a large model's is on a GPU."""
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))


def accumulating_step(library: Any, model: nn.Module, batches: list[torch.Tensor], ranks: int) -> Callable[[], None]:
    """A step on micro-batches of unequal size, with clipping. Only fabric has `weight=`: the others sum the weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if library is None:
        parameters = list(model.parameters())
        model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
        backward, no_sync = torch.Tensor.backward, getattr(model, "no_sync", nullcontext)
        clip = partial(nn.utils.clip_grad_norm_, parameters, 1.0)
    elif hasattr(library, "prepare"):
        model, optimizer = library.prepare(model, optimizer)
        backward, no_sync = library.backward, partial(library.no_sync, model)
        clip = partial(library.clip_grad_norm_, list(model.parameters()), 1.0)
    else:
        model, optimizer = library.setup(model, optimizer)
        backward, no_sync = library.backward, partial(library.no_backward_sync, model)
        clip = partial(library.clip_gradients, model, optimizer, max_norm=1.0)
    takes_weights = isinstance(library, Fabric)

    def run() -> None:
        total = torch.tensor(sum(map(len, batches)))
        if ranks > 1 and not takes_weights:
            torch.distributed.all_reduce(total)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else no_sync():
                loss = model(batch).square().mean()
                if takes_weights:
                    backward(loss, weight=len(batch))
                else:
                    backward(loss * (len(batch) * ranks / total))
        clip()
        optimizer.step()
        optimizer.zero_grad()

    return run


def accumulation(fabric: Fabric, work: str, tensors: int, micro_batches: int, rounds: int) -> Row:
    ranks = fabric.world_size
    batches = [torch.randn(4 + number, 8) for number in range(micro_batches)]
    libraries = {RAW: None, OURS: fabric} | {name: peer(name, ranks) for name in PEERS}
    steps = {name: accumulating_step(library, narrow(tensors), batches, ranks) for name, library in libraries.items()}
    for step in steps.values():
        for _ in range(16 // micro_batches):  # fabric checks its first passes
            step()
    return Row(work, "by hand", *interleave(steps, rounds, between=fabric.barrier))


def accumulation_in_one_process() -> Row:
    work = "two micro-batches with `weight=` and clipping, 3,000 tensors, 1 process"
    return accumulation(Fabric(accelerator="cpu", devices=1), work, 3000, 2, rounds=12)


def accumulation_under_ddp(fabric: Fabric) -> Row:
    work = "four micro-batches with `weight=` and clipping, 300 tensors, DDP"
    return accumulation(fabric, work, 300, 4, rounds=30)


def set_up(fabric: Fabric) -> Row:
    built: list[Any] = []

    def build() -> None:
        model = narrow(3000)
        built[:] = model, torch.optim.SGD(model.parameters(), lr=1e-3)
        gc.collect()  # the models of earlier turns
        fabric.barrier()

    contenders = {
        RAW: lambda: nn.parallel.DistributedDataParallel(built[0]),
        OURS: lambda: Fabric(accelerator="cpu", devices=2).setup(*built),
    }
    for name in PEERS:
        other = peer(name, 2)
        contenders[name] = partial(lambda call: call(*built), other.prepare if name == ACCELERATE else other.setup)
    return Row("set-up of 3,000 tensors, DDP", "torch's DDP", *interleave(contenders, 5, between=build))


def on_two_ranks(fabric: Fabric) -> list[Row]:
    return [*ddp(fabric), accumulation_under_ddp(fabric), set_up(fabric)]


def rows() -> list[Row]:
    return [*overhead(), accumulation_in_one_process(), *on_ranks(2, on_two_ranks)]


if __name__ == "__main__":
    print(*rows(), sep="\n")
