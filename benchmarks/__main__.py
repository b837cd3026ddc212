"""Run the benchmarks and print their tables: all, or those named. --write puts them in docs/performance.md."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    calls,
    checkpoints,
    collectives,
    files,
    finetune,
    gpu,
    mesh,
    restart,
    resume,
    sharding,
    startup,
    step,
    streams,
)
from benchmarks.timing import OURS, PEERS, Row, show_time

DOCS = Path(__file__).parent.parent / "docs"


def table(header: list[str], rows: list[list[str]] | list[tuple[str, str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def show_ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.3f}" if ratio < 0.1 else f"{ratio:.2f}"


def ratios(rows: list[Row]) -> str:
    """A table with a column for each peer that has done any of the work."""
    names = [name for name in (*PEERS, OURS) if any(name in row.ratios for row in rows)]
    lines = [
        [row.work, f"{row.baseline}, {show_time(row.seconds)}", *(show_ratio(row.ratios.get(name)) for name in names)]
        for row in rows
    ]
    return table(["work", "baseline", *names], lines)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ["torch", *({"Accelerate": "accelerate"}.get(name, "lightning") for name in PEERS)]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = model[1] if model else platform.machine()
    return f"Measured on {os.cpu_count()} cores of {cpu}, with Python {platform.python_version()}, {versions}."


def plot(rows: list[Row]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(9, 0.6 * len(rows) + 1), layout="constrained")
    names = [OURS, *PEERS]
    for offset, (name, colour) in enumerate(zip(names, ("#1f6feb", "#8b949e", "#d0d7de"), strict=False)):
        shown = [(line + 0.27 * (offset - 1), row.ratios[name]) for line, row in enumerate(rows) if name in row.ratios]
        axes.bar_label(axes.barh(*zip(*shown, strict=True), 0.27, label=name, color=colour), fmt=" %.2f", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.work for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("time, as a ratio to plain PyTorch (shorter is faster)")
    axes.legend(loc="upper right")
    figure.savefig(DOCS / "performance.png", dpi=90)


def figures(lines: list[tuple[str, str]]) -> str:
    return table(["measure", "figure"], lines)


def main() -> None:
    gpu_rows, gpu_memory = gpu.measure()
    timings: dict[str, Callable[[], list[Row]]] = {
        "speed": lambda: [*step.rows(), *collectives.rows(), *startup.measure(), *gpu_rows],
        "sharding": lambda: [*mesh.rows(), *sharding.rows()],
        "checkpoints": lambda: [*checkpoints.rows(), *finetune.rows()],
        "loaders": streams.rows,
        "calls": calls.rows,
        "growth": collectives.growth,
    }
    tables: dict[str, Callable[[], str]] = {
        "memory": lambda: figures([*sharding.measure(), *gpu_memory]),
        "checkpoint-memory": lambda: figures([*checkpoints.measure(), *resume.measure()]),
        "finetune": lambda: figures(finetune.measure()),
        "restart": lambda: table(restart.HEADER, restart.measure()),
        "files": lambda: table(["count", "4 ranks", "8 ranks", "16 ranks"], files.measure()),
    }
    names = [*timings, *tables]
    wanted = [word for word in sys.argv[1:] if word != "--write"] or names
    if unknown := [name for name in wanted if name not in names]:
        sys.exit(f"There is no table called {unknown[0]!r}. Name any of: {', '.join(names)}.")
    for name in wanted:
        rows = timings[name]() if name in timings else []
        text = ratios(rows) if rows else tables[name]()
        print(text, end="\n\n", flush=True)
        if "--write" in sys.argv:
            write(name, f"{hardware()}\n\n{text}" if name == "speed" else text)
            if name == "speed":
                plot(rows)


def write(name: str, text: str) -> None:
    page = DOCS / "performance.md"
    before, rest = page.read_text().split(f"<!-- {name} -->\n")
    page.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}")


if __name__ == "__main__":
    main()
