"""Comparing libraries fairly on a noisy machine.

A machine's speed drifts, so times from different runs cannot be compared. Here the libraries take turns within each
round, and only ratios of times from the same round are reported.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fabric import Fabric
from fabric.strategies import DDPStrategy

RAW, OURS, LIGHTNING, ACCELERATE = "baseline", "fabric", "Lightning Fabric", "Accelerate"
PEERS = [
    name for name, module in ((LIGHTNING, "lightning"), (ACCELERATE, "accelerate")) if importlib.util.find_spec(module)
]


@dataclass
class Row:
    """One piece of work: each contender's cost as a ratio to the baseline's."""

    work: str
    baseline: str
    seconds: float
    ratios: dict[str, float]

    def __str__(self) -> str:
        ratios = ", ".join(f"{name} {ratio:.3f}" for name, ratio in self.ratios.items())
        return f"{self.work}: {self.baseline} {show_time(self.seconds)}; {ratios}"


def show_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds:.1f} s"


def interleave(
    contenders: dict[str, Callable[[], Any]], rounds: int, calls: int = 1, between: Callable[[], Any] = lambda: None
) -> tuple[float, dict[str, float]]:
    """Time all contenders in each round, in rotating order.

    Returns the baseline's median seconds per call, and each other contender's median ratio to the baseline.
    `between` runs before each turn, and is not timed.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(-1, rounds):  # the first round only warms up
        first = number % len(names)
        for name in names[first:] + names[:first]:
            between()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            if number >= 0:
                times[name].append((time.perf_counter() - start) / calls)
    base = times.pop(RAW)
    ratios = {name: statistics.median(t / b for t, b in zip(own, base, strict=True)) for name, own in times.items()}
    return statistics.median(base), ratios


def on_ranks(ranks: int, function: Callable[..., Any], *args: Any, strategy: Any = DDPStrategy) -> Any:
    """Rank 0's result of `function(fabric, *args)` on new CPU ranks, whose process group the peers share."""
    return Fabric(accelerator="cpu", devices=ranks, strategy=strategy(start_method="spawn")).launch(function, *args)


def peer(name: str, ranks: int = 1) -> Any:
    """Lightning's `Fabric` or Accelerate's `Accelerator` on the CPU, in the process group that this rank has."""
    if name == ACCELERATE:
        import accelerate

        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return accelerate.Accelerator(cpu=True)
    import lightning.fabric

    other = lightning.fabric.Fabric(accelerator="cpu", devices=ranks)
    other.launch()
    return other
