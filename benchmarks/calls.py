"""Every public call that moves no file, on a small input and on one ten times larger.

The baseline is what a script would write with torch alone. Where that takes a microsecond or two, any wrapper is
several times slower, so read a ratio beside its baseline's time. A ratio that rises with the input is a fault.

`python -m benchmarks.calls` prints the rows. `python -m benchmarks.calls all` adds ZeRO, and every precision under DDP.
"""

import contextlib
import csv
import io
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.step import narrow
from benchmarks.timing import ACCELERATE, LIGHTNING, OURS, PEERS, RAW, Row, interleave, on_ranks, peer
from fabric import Fabric
from fabric.loggers import CSVLogger

SCALES = (1, 10)
PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true", "64-true")
_DTYPES = {"32": torch.float32, "64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}
_SECONDS_A_TURN = 0.004


@dataclass
class Case:
    """One call on one input. `call` takes fabric's `Fabric` or Lightning's, and `accelerate` an `Accelerator`."""

    work: str
    by_hand: Callable[[], Any]
    call: Callable[[Any], Any]
    is_in_lightning: bool = True
    accelerate: Callable[[Any], Any] | None = None


def inside(context: AbstractContextManager[Any]) -> None:
    with context:
        pass


def compare(fabric: Fabric, work: str, contenders: dict[str, Callable[[], Any]], rounds: int = 5) -> Row:
    """Time the contenders, each for a few milliseconds in a turn."""
    contenders[OURS]()
    start = time.perf_counter()
    contenders[OURS]()
    calls = fabric.broadcast(max(1, min(200, int(_SECONDS_A_TURN / (time.perf_counter() - start)))))
    where = "1 process" if fabric.world_size == 1 else fabric.strategy.name
    return Row(f"{work}, {where}", "by hand", *interleave(contenders, rounds, calls, fabric.barrier))


def run_cases(fabric: Fabric, cases: list[Case]) -> list[Row]:
    others = {name: peer(name, fabric.world_size) for name in PEERS}
    found = []
    for case in cases:
        contenders = {RAW: case.by_hand, OURS: partial(case.call, fabric)}
        if case.is_in_lightning and LIGHTNING in others:
            contenders[LIGHTNING] = partial(case.call, others[LIGHTNING])
        if case.accelerate and ACCELERATE in others:
            contenders[ACCELERATE] = partial(case.accelerate, others[ACCELERATE])
        with contextlib.redirect_stdout(io.StringIO()):
            found.append(compare(fabric, case.work, contenders))
    return found


# Calls that do not communicate


def seed_by_hand() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


class Callback:
    def on_step(self, loss: float) -> None:
        pass


def local_cases() -> Iterator[Case]:
    cpu = torch.device("cpu")
    yield Case(
        "print", partial(print, "step", 1), lambda f: f.print("step", 1), accelerate=lambda a: a.print("step", 1)
    )
    yield Case("seed_everything", seed_by_hand, lambda f: f.seed_everything(0, verbose=False))
    yield Case("init_tensor", lambda: inside(torch.device("cpu")), lambda f: inside(f.init_tensor()))
    yield Case("init_module", lambda: inside(torch.device("cpu")), lambda f: inside(f.init_module()))
    for scale in SCALES:
        batch = {f"field {n}": torch.zeros(8) for n in range(4 * scale)}
        model = narrow(20 * scale)
        yield Case(
            f"to_device of {len(batch)} tensors",
            lambda batch=batch: {name: value.to(cpu, non_blocking=True) for name, value in batch.items()},
            lambda f, batch=batch: f.to_device(batch),
        )
        yield Case(f"to_device of a model of {20 * scale}", partial(model.to, cpu), lambda f, m=model: f.to_device(m))


def callbacks() -> Row:
    callback = Callback()
    fabric = Fabric(accelerator="cpu", devices=1, callbacks=[callback])
    contenders = {RAW: partial(callback.on_step, loss=1.0), OURS: partial(fabric.call, "on_step", loss=1.0, step=1)}
    if LIGHTNING in PEERS:
        other = type(peer(LIGHTNING))(accelerator="cpu", devices=1, callbacks=[callback])
        contenders[LIGHTNING] = partial(other.call, "on_step", loss=1.0)
    return compare(fabric, "call of a callback", contenders)


def logging(folder: str, count: int, as_tensors: bool) -> Row:
    """Lightning Fabric is the baseline where it is installed."""
    metrics: dict[str, Any] = {f"metric {n}": torch.rand(()) if as_tensors else random.random() for n in range(count)}
    fabric = Fabric(accelerator="cpu", devices=1, loggers=CSVLogger(folder))
    work = f"log_dict of {count} {'tensors' if as_tensors else 'values'} to CSV"
    with open(os.path.join(folder, "by hand.csv"), "w") as file:
        writer = csv.DictWriter(file, list(metrics))
        baseline, by_hand = "csv.DictWriter", lambda: writer.writerow({k: float(v) for k, v in metrics.items()})
        if LIGHTNING in PEERS:
            import lightning.fabric

            logger = lightning.fabric.loggers.CSVLogger(folder, name="peer")
            other = lightning.fabric.Fabric(accelerator="cpu", devices=1, loggers=logger)
            baseline, by_hand = LIGHTNING, partial(other.log_dict, metrics)
        timings = interleave({RAW: by_hand, OURS: partial(fabric.log_dict, metrics)}, rounds=7, calls=100)
    fabric.logger.finalize("success")
    return Row(work, baseline, *timings)


def loggers() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return [logging(folder, count, as_tensors) for as_tensors in (False, True) for count in (1, 20, 200)]


# Calls that communicate


def all_gather_by_hand(tensor: Tensor) -> Tensor:
    rows = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    dist.all_gather(list(rows), tensor)
    return rows


def gather_by_hand(tensor: Tensor) -> Tensor:
    """The ranks exchange their lengths, and then their padded tensors."""
    lengths = all_gather_by_hand(torch.tensor(len(tensor))).tolist()
    rows = all_gather_by_hand(nn.functional.pad(tensor, (0, max(lengths) - len(tensor))))
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])


def any_by_hand() -> bool:
    dist.all_reduce(flag := torch.zeros(()))
    return bool(flag)


def first_by_hand() -> None:
    dist.barrier()
    dist.barrier()


def collective_cases() -> Iterator[Case]:
    yield Case("barrier", dist.barrier, lambda f: f.barrier(), accelerate=lambda a: a.wait_for_everyone())
    yield Case("should_stop", any_by_hand, lambda f: f.should_stop(), False, lambda a: a.check_trigger())
    yield Case("rank_zero_first", first_by_hand, lambda f: inside(f.rank_zero_first()))
    yield Case("in_step, one item", lambda: (any_by_hand(), any_by_hand()), lambda f: list(f.in_step([0])), False)
    yield Case("shared_rng", lambda: dist.broadcast(torch.get_rng_state(), 0), lambda f: inside(f.shared_rng()), False)
    for scale in SCALES:
        yield from sized_collective_cases(scale)
    # Last, since from its first call on fabric measures all others.
    yield Case("report", lambda: dist.all_gather_object([None] * 2, time.time()), lambda f: f.report(), False)


def sized_collective_cases(scale: int) -> Iterator[Case]:
    tensor = torch.zeros(10_000 * scale)
    settings = {f"name {n}": [n, "text"] for n in range(100 * scale)}
    size = f"{tensor.nbytes // 1000} kB"
    yield Case(
        f"all_gather of {size}",
        partial(all_gather_by_hand, tensor),
        lambda f: f.all_gather(tensor),
        accelerate=lambda a: a.gather(tensor),
    )
    yield Case(
        f"gather of {size}",
        partial(gather_by_hand, tensor),
        lambda f: f.gather(tensor),
        False,
        lambda a: a.gather(a.pad_across_processes(tensor)),
    )
    yield Case(
        f"all_reduce of {size} with sync_grads",
        lambda: dist.all_reduce(tensor.clone()),
        lambda f: f.all_reduce(tensor, sync_grads=True),
        False,
    )
    yield Case(f"broadcast of {size}", partial(dist.broadcast, tensor, 0), lambda f: f.broadcast(tensor))
    yield Case(
        f"broadcast of {len(settings)} settings",
        lambda: dist.broadcast_object_list([settings]),
        lambda f: f.broadcast(settings),
    )


def loader_cases(fabric: Fabric) -> Iterator[Case]:
    """A loader's set-up with its first batch, since either may be the one to draw the order."""
    for scale in SCALES:
        data = TensorDataset(torch.zeros(10_000 * scale, 4))

        def by_hand(data: TensorDataset = data) -> Any:
            sampler = DistributedSampler(data) if fabric.world_size > 1 else None
            return next(iter(DataLoader(data, 8, shuffle=sampler is None, sampler=sampler)))

        make = partial(DataLoader, data, 8, shuffle=True)
        yield Case(
            f"setup_dataloaders and a batch of {len(data):,} samples",
            by_hand,
            lambda f, make=make: next(iter(f.setup_dataloaders(make()))),
            accelerate=lambda a, make=make: next(iter(a.prepare(make()))),
        )


# The calls of a step, in each precision


class TakesLists(nn.Linear):
    """A model that is given token ids and a tensor for each sample, as a detection model is."""

    def forward(self, ids: list[list[int]], images: list[Tensor]) -> Tensor:  # type: ignore[override]
        return super().forward(torch.stack(images) + torch.tensor(ids)[:, :8]).sum()


class Trainer:
    """A model in one precision, under a Fabric of either library, or else with torch alone."""

    def __init__(self, library: Any, model: nn.Module, precision: str, strategy: str | None) -> None:
        self.library, self.dtype = library, _DTYPES[precision.split("-")[0]]
        self.is_mixed = precision.endswith("mixed")
        self.scaler = torch.amp.GradScaler("cpu", 1.0, enabled=library is None and precision == "16-mixed")
        make_optimizer: Any = torch.optim.SGD
        if library is not None:
            self.model, self.optimizer = library.setup(model, make_optimizer(model.parameters(), lr=0.0))
            return
        if strategy == "ddp_sharded":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            make_optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=make_optimizer)
        model = model if self.is_mixed else model.to(self.dtype)
        self.model = nn.parallel.DistributedDataParallel(model) if strategy else model
        self.optimizer = make_optimizer(model.parameters(), lr=0.0)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.library is not None:
            return self.library.autocast()
        return torch.autocast("cpu", self.dtype) if self.is_mixed else nullcontext()

    def forward(self, *arguments: Any) -> Tensor:
        """By hand, the last argument is the tensor, or the list of tensors, that may need a cast."""
        if self.library is not None:
            return self.model(*arguments)
        *others, last = arguments
        if not self.is_mixed and self.dtype != torch.float32:
            last = [tensor.to(self.dtype) for tensor in last] if isinstance(last, list) else last.to(self.dtype)
        with self.autocast():
            return self.model(*others, last).float()

    def step(self, batch: Tensor) -> None:
        """Two micro-batches, clipping and a step."""
        library = self.library
        no_sync = partial(library.no_backward_sync, self.model) if library else getattr(self.model, "no_sync", None)
        for context in (no_sync or nullcontext, nullcontext):
            with context():
                loss = self.forward(batch).square().mean() * 1e-6  # which does not overflow under a loss scale
                library.backward(loss) if library else self.scaler.scale(loss).backward()
        if library:
            library.clip_gradients(self.model, self.optimizer, max_norm=1.0, error_if_nonfinite=False)
            self.optimizer.step()
        else:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()


def step_rows(precision: str, strategy: str | None) -> list[Row]:
    """By hand, `16-true` has no loss scale, since torch's refuses such gradients. fabric's has one."""
    options: dict[str, Any] = {"accelerator": "cpu", "devices": 2 if strategy else 1, "precision": precision}
    fabric = Fabric(strategy=strategy or "auto", **options)
    libraries = {RAW: None, OURS: fabric}
    if LIGHTNING in PEERS and strategy != "ddp_sharded" and precision != "16-mixed":  # it has neither on the CPU
        libraries[LIGHTNING] = type(peer(LIGHTNING, fabric.world_size))(**options)
        libraries[LIGHTNING].launch()

    def trainers(make: Callable[[], nn.Module]) -> dict[str, Trainer]:
        return {name: Trainer(library, make(), precision, strategy) for name, library in libraries.items()}

    found = []
    for scale in SCALES:
        steps = {
            name: partial(one.step, torch.ones(4, 8)) for name, one in trainers(partial(narrow, 20 * scale)).items()
        }
        steps[OURS]()
        found.append(compare(fabric, f"two micro-batches and clipping, {20 * scale} tensors, {precision}", steps))
    with_lists = trainers(partial(TakesLists, 8, 8))
    for samples in (8 * scale for scale in SCALES):
        arguments = [list(range(128)) for _ in range(samples)], [torch.ones(8) for _ in range(samples)]
        forwards = {name: partial(one.forward, *arguments) for name, one in with_lists.items()}
        found.append(compare(fabric, f"forward with lists of {samples} samples, {precision}", forwards))
    if strategy is None and precision == "bf16-mixed":
        contexts = {name: lambda one=one: inside(one.autocast()) for name, one in with_lists.items()}
        found.append(compare(fabric, f"autocast, {precision}", contexts))
    return found


def in_one_process() -> list[Row]:
    torch.set_num_threads(1)
    fabric = Fabric(accelerator="cpu", devices=1)
    found = [*run_cases(fabric, [*local_cases(), *loader_cases(fabric)]), callbacks(), *loggers()]
    return found + [row for precision in PRECISIONS for row in step_rows(precision, None)]


def on_two_ranks(fabric: Fabric, is_whole: bool) -> list[Row]:
    precisions, strategies = (PRECISIONS, ("ddp", "ddp_sharded")) if is_whole else (PRECISIONS[:2], ("ddp",))
    found = [row for strategy in strategies for precision in precisions for row in step_rows(precision, strategy)]
    return found + run_cases(fabric, [*loader_cases(fabric), *collective_cases()])


def rows(is_whole: bool = False) -> list[Row]:
    return [*in_one_process(), *on_ranks(2, on_two_ranks, is_whole)]


if __name__ == "__main__":
    print(*rows(is_whole="all" in sys.argv), sep="\n")
