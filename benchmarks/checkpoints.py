"""What a checkpoint of 512 MB costs in memory and in time: `python -m benchmarks.checkpoints`.

Each memory figure is measured in a new process: its peak resident size during the call, less its size before. That
needs Linux.
"""

import ctypes
import importlib.util
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

SIZE = 512 * 10**6


def _fabric(library: str) -> Any:
    return importlib.import_module(library).Fabric(accelerator="cpu", devices=1)


def _state(fabric: Any, size: int = SIZE, tensors: int = 64) -> dict[str, Any]:
    """A model and its Adam state, of `size` bytes together."""
    model = nn.Module()
    model.weights = nn.ParameterList(torch.rand(size // (3 * 4 * tensors)) for _ in range(tensors))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    fabric.backward(sum(parameter.sum() for parameter in model.parameters()))
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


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


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    pending = call()
    took = time.perf_counter() - start
    if pending is not None:
        pending.result()
    return took


def _medians(*calls: Callable[[], Any], rounds: int) -> list[float]:
    """Each call's median seconds. The calls take turns, and the first round only warms up."""
    times = [[_seconds(call) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def _times(folder: Path, rounds: int) -> list[tuple[str, str]]:
    fabric = _fabric("fabric")
    state = _state(fabric)
    plain = {key: value.state_dict() for key, value in state.items()}
    raw, stall, blocking = _medians(
        lambda: torch.save(plain, folder / "raw.ckpt"),
        lambda: fabric.save(folder / "timed.ckpt", state, blocking=False),
        lambda: fabric.save(folder / "timed.ckpt", state),
        rounds=rounds,
    )
    states = [_state(fabric, 12 * 256 * tensors, tensors) for tensors in (100, 1000)]
    few, many = _medians(*(partial(fabric.save, folder / "many.ckpt", one) for one in states), rounds=rounds)
    numbers = {"seen": list(range(10**6))}
    raw_list, our_list = _medians(
        lambda: torch.save(numbers, folder / "raw.ckpt"),
        lambda: fabric.save(folder / "list.ckpt", numbers),
        rounds=rounds,
    )
    return [
        ("Stall of `blocking=False` from the second save on, over `torch.save`", f"{stall / raw:.2f}"),
        ("Time of a blocking save, synced to disk, over `torch.save`, which does not sync", f"{blocking / raw:.2f}"),
        ("Time to save 1000 small parameter tensors, over 100", f"{many / few:.1f}"),
        ("Time to save a list of a million numbers, over `torch.save`", f"{our_list / raw_list:.2f}"),
    ]


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(rounds: int = 5) -> list[tuple[str, str]]:
    """A label and a ratio for each figure."""
    libraries = {"fabric": ""}
    if importlib.util.find_spec("lightning"):
        libraries["lightning.fabric"] = " (Lightning)"
    cases = [
        ("Extra memory of a save", "save", False),
        ("Extra memory of a load at start-up", "load", True),
        ("Extra memory of a load over existing optimizer state", "load", False),
    ]
    with tempfile.TemporaryDirectory() as name:
        rows = []
        for label, call, fresh in cases:
            for library, note in libraries.items():
                ratio = _in_new_process(_extra_memory, library, call, Path(name), fresh)
                rows.append((f"{label}, over the state's size{note}", f"{ratio:.2f}"))
        return rows + _in_new_process(_times, Path(name), rounds)


if __name__ == "__main__":
    for label, figure in measure():
        print(f"{figure:>6}  {label}")
