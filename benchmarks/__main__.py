"""Run the benchmarks and print their tables: all, or those named. --write puts them in docs/performance.md."""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

from benchmarks import (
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
SECTIONS = ["speed", "growth", "restart", "sharding", "mesh", "checkpoints", "streams", "files", "finetune"]


def table(header: list[str], rows: list[list[str]] | list[tuple[str, str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def show_ratio(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.3f}" if ratio < 0.1 else f"{ratio:.2f}"


def ratios(rows: list[Row], peers: list[str], targets: bool) -> str:
    header = ["work", "baseline", *peers, OURS]
    if targets:
        header.append("target")
    lines = []
    for row in rows:
        cells = [row.work, f"{row.baseline}, {show_time(row.seconds)}"]
        cells += [show_ratio(row.ratios.get(name)) for name in (*peers, OURS)]
        if targets:
            cells.append(f"{row.target}" if row.ratios[OURS] <= row.target else f"{row.target} (missed)")
        lines.append(cells)
    return table(header, lines)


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


def main() -> None:
    wanted = [word for word in sys.argv[1:] if word != "--write"] or SECTIONS
    gpu_rows, gpu_memory = gpu.measure()
    speed = [*step.rows(), *collectives.rows(), *startup.measure(), *gpu_rows] if "speed" in wanted else []
    sections = {
        "speed": lambda: f"{hardware()}\n\n{ratios(speed, PEERS, targets=True)}",
        "growth": lambda: ratios(collectives.growth(), [], targets=False),
        "restart": lambda: table(restart.HEADER, restart.measure()),
        "sharding": lambda: table(["measure", "figure"], [*sharding.measure(), *gpu_memory]),
        "mesh": lambda: table(["measure", "figure"], mesh.measure()),
        "checkpoints": lambda: table(["measure", "figure"], [*checkpoints.measure(), *resume.measure()]),
        "streams": lambda: ratios(streams.rows(), PEERS, targets=True),
        "files": lambda: table(["count", "4 ranks", "8 ranks", "16 ranks", "1,024, projected"], files.measure()),
        "finetune": lambda: table(["measure", "figure"], finetune.measure()),
    }
    page = DOCS / "performance.md"
    for name in wanted:
        print(text := sections[name](), end="\n\n", flush=True)
        if "--write" in sys.argv:
            before, rest = page.read_text().split(f"<!-- {name} -->\n")
            page.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n{rest[rest.index('<!-- end -->') :]}")
            if name == "speed":
                plot(speed)


if __name__ == "__main__":
    main()
