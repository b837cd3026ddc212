"""The time that checkpoints take: `python -m benchmarks.checkpoints`. With `--memory`, the memory for one of 512 MB.

Each memory figure is measured in a new process: its peak resident size during the call, less its size before. That
needs Linux.
"""

import ctypes
import importlib.util
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.timing import ACCELERATE, LIGHTNING, OURS, PEERS, RAW, Row, interleave, on_ranks, peer
from fabric import Fabric
from fabric.strategies import FSDPStrategy

SIZE = 512 * 10**6


def _fabric(library: str) -> Any:
    return importlib.import_module(library).Fabric(accelerator="cpu", devices=1)


class _Model(nn.Module):
    def __init__(self, size: int, tensors: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.rand(size // (4 * tensors)) for _ in range(tensors))

    def forward(self, factor: float) -> torch.Tensor:
        return factor * sum(weight.sum() for weight in self.weights)


def _model_and_adam(size: int, tensors: int) -> tuple[nn.Module, torch.optim.Adam]:
    """After a step, the two have `size` bytes together."""
    model = _Model(size // 3, tensors)
    return model, torch.optim.Adam(model.parameters())


def _step(library: Any, model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """The state of a model and an optimizer that are set up, after one step."""
    library.backward(model(1.0))
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def _state(fabric: Any, size: int = SIZE) -> dict[str, Any]:
    return _step(fabric, *fabric.setup(*_model_and_adam(size, 64)))


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _resident_after_trim() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # memory that was freed, but is still resident, would hide a copy
    return _resident("VmRSS")


def _extra_memory(library: str, call: str, folder: Path, fresh: bool = False) -> float:
    fabric, path = _fabric(library), folder / f"{library}.ckpt"
    small = _state(fabric, 10**4)  # so that imports on first use are not counted
    fabric.save(folder / "small.ckpt", small)
    fabric.load(folder / "small.ckpt", small)
    state = _state(fabric)
    if fresh:
        state["optimizer"].state.clear()
    before = _resident_after_trim()
    Path("/proc/self/clear_refs").write_text("5")
    getattr(fabric, call)(path, state)
    peak = _resident("VmHWM")
    if fresh:  # the optimizer state that a load at start-up creates is not extra
        before = _resident_after_trim()
    return (peak - before) / SIZE


def _save_and_sync(content: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.state_dict() for key, value in state.items()}


def _row(fabric: Fabric, work: str, baseline: str, calls: dict[str, Callable[[], Any]], rounds: int = 7) -> Row:
    """Each call is timed until the slowest rank has finished it."""

    def on_all_ranks(call: Callable[[], Any]) -> None:
        call()
        fabric.barrier()

    contenders = {name: partial(on_all_ranks, call) for name, call in calls.items()}
    return Row(work, baseline, *interleave(contenders, rounds, between=fabric.barrier))


def _peers(fabric: Fabric, build: Callable[[], Any], folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each peer's call that saves what `build` gives, and its call that loads that again. Neither syncs or checks."""
    saves, loads = {}, {}
    for name in PEERS:
        other, path = peer(name, fabric.world_size), folder / name
        if name == ACCELERATE:
            _step(other, *other.prepare(*build()))
            saves[name], loads[name] = partial(other.save_state, path), partial(other.load_state, path)
        else:
            state = _step(other, *other.setup(*build()))
            saves[name], loads[name] = partial(other.save, path, state), partial(other.load, path, state)
    return saves, loads


def one_file(folder: Path) -> list[Row]:
    """A state of 200 MB in one process."""
    fabric, build = Fabric(accelerator="cpu", devices=1), partial(_model_and_adam, 200 * 10**6, 64)
    state, ours, raw = _step(fabric, *fabric.setup(*build())), folder / "ours.ckpt", folder / "raw.ckpt"
    saves, _ = _peers(fabric, build, folder)
    saves |= {RAW: lambda: _save_and_sync(_plain(state), raw), OURS: partial(fabric.save, ours, state)}
    found = [_row(fabric, "save of 200 MB, with its checksum", "torch.save and fsync", saves, rounds=3)]

    pending = []
    stalls = {RAW: saves[RAW], OURS: lambda: pending.append(fabric.save(ours, state, blocking=False))}
    times = interleave(stalls, 3, between=lambda: pending and pending.pop().result())
    found.append(Row("the stall of that save with blocking=False", "torch.save and fsync", *times))

    weights = _model_and_adam(600 * 10**6, 64)[0]
    fabric.save(ours, {"model": weights})
    loads = {
        RAW: lambda: weights.load_state_dict(torch.load(ours, mmap=True)["model"]),
        OURS: partial(fabric.load, ours, {"model": weights}),
    }
    if LIGHTNING in PEERS:
        loads[LIGHTNING] = partial(peer(LIGHTNING).load, ours, {"model": weights})
    return [*found, _row(fabric, "load of 200 MB, with its checksum", "torch.load(mmap=True)", loads)]


def small_tensors(fabric: Fabric, folder: Path) -> list[Row]:
    """300 parameters with Adam's three tensors for each."""
    build = partial(_model_and_adam, 300 * 12 * 1024, 300)
    state, steps = _step(fabric, *fabric.setup(*build())), itertools.count()

    def save_by_hand() -> None:
        if fabric.is_global_zero:
            _save_and_sync(_plain(state), folder / "raw.ckpt")

    def load_by_hand() -> None:
        for key, saved in torch.load(folder / "raw.ckpt").items():
            state[key].load_state_dict(saved)

    saves, loads = _peers(fabric, build, folder)
    saves |= {RAW: save_by_hand, OURS: lambda: fabric.checkpoint(folder / "run", state, next(steps), keep=2)}
    loads |= {RAW: load_by_hand, OURS: partial(fabric.resume, folder / "run", state)}
    return [
        _row(fabric, "checkpoint of 1,200 small tensors under ddp", "torch.save and fsync", saves, rounds=15),
        _row(fabric, "resume from it", "torch.load", loads, rounds=5),
    ]


def sharded(fabric: Fabric, folder: Path) -> list[Row]:
    """A state of 300 MB under FSDP, which the peers do not offer on the CPU."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    state, steps = _step(fabric, *fabric.setup(*_model_and_adam(300 * 10**6, 64))), itertools.count()
    model, optimizer = state["model"].module, state["optimizer"]

    def load_by_hand() -> None:
        plain = _plain(state)
        dcp.load(plain, checkpoint_id=folder / "dcp")
        model.load_state_dict(plain["model"])
        optimizer.load_state_dict(plain["optimizer"])

    saves = {
        RAW: lambda: dcp.save(_plain(state), checkpoint_id=folder / "dcp"),
        OURS: lambda: fabric.checkpoint(folder / "sharded", state, next(steps), keep=1),
    }
    loads = {RAW: load_by_hand, OURS: partial(fabric.resume, folder / "sharded", state)}
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    gathers = {
        RAW: partial(states.get_model_state_dict, model, options=options),
        OURS: partial(fabric.full_state_dict, state["model"]),
    }
    baseline = "torch.distributed.checkpoint"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected an existing checkpoint")
        return [
            _row(fabric, "checkpoint of 300 MB under fsdp, with checksums", baseline, saves, rounds=3),
            _row(fabric, "resume from it, with checksums", baseline, loads, rounds=5),
            _row(fabric, "full_state_dict of its 100 MB of weights", baseline, gathers, rounds=5),
        ]


def rows() -> list[Row]:
    """The times of saving and loading."""
    found: list[Row] = []
    for run in (
        partial(_in_new_process, one_file),
        partial(on_ranks, 2, small_tensors),
        partial(on_ranks, 2, sharded, strategy=FSDPStrategy),
    ):
        with tempfile.TemporaryDirectory() as folder:
            found += run(Path(folder))
    return found


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure() -> list[tuple[str, str]]:
    """A label and a ratio for each figure of memory."""
    libraries = {"fabric": ""}
    if importlib.util.find_spec("lightning"):
        libraries["lightning.fabric"] = " (Lightning)"
    cases = [
        ("Extra memory of a save", "save", False),
        ("Extra memory of a load at start-up", "load", True),
        ("Extra memory of a load over existing optimizer state", "load", False),
    ]
    with tempfile.TemporaryDirectory() as name:
        found = []
        for label, call, fresh in cases:
            for library, note in libraries.items():
                ratio = _in_new_process(_extra_memory, library, call, Path(name), fresh)
                found.append((f"{label}, over the state's size{note}", f"{ratio:.2f}"))
        return found


if __name__ == "__main__":
    print(*(measure() if "--memory" in sys.argv else rows()), sep="\n")
