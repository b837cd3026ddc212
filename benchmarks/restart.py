"""Restart time: from SIGKILL to one rank, to the end of the next step, beside the same job's cold start."""

import importlib.util
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import show_time

HEADER = ["script imports", "launcher", "cold start", "restart", "over fabric's cold start", "extra memory"]
SCRIPT = """
import itertools, os, time
import torch
{imports}
from fabric import Fabric

fabric = Fabric(accelerator="cpu")
model = torch.nn.Linear(64, 64)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
state = {{"model": model, "optimizer": optimizer}}
resumed = fabric.resume("checkpoints", state)
for step in itertools.count():
    optimizer.zero_grad()
    fabric.backward(model(torch.ones(64)).square().mean())
    optimizer.step()
    if step == 0 and fabric.global_rank == 1:
        print("stepped", os.getpid(), flush=True)
    if step == 0 and not resumed:
        fabric.checkpoint("checkpoints", state, step=1)
    if step == 1 and fabric.global_rank == 1:
        time.sleep(2.5)  # for the launcher to learn of the last imports
        print("training", flush=True)
"""
IMPORTS = {"torch": "", "transformers": "from transformers import LlamaForCausalLM"}
FABRIC = ["-m", "fabric", "run", "--devices", "2", "--max-restarts", "1"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
WARM = "fabric run"
READY = r"(?s)ready for a warm restart, from process (\d+)\n(?!.*making more imports)"


@dataclass
class Trial:
    cold_start: float
    restart: float
    template_mib: float


def private_mib(pid: int) -> float:
    """The memory that a process shares with no other."""
    sizes = re.findall(r"Private_\w+: +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return sum(map(int, sizes)) / 1024


def trial(launcher: list[str], imports: str, is_warm: bool) -> Trial:
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent), "FABRIC_LOG_LEVEL": "DEBUG"}
    lines: list[str] = []

    def read_until(pattern: str) -> re.Match[str]:
        while not (found := re.search(pattern, "".join(lines))):
            lines.append(job.stdout.readline())
            if not lines[-1]:
                raise RuntimeError(f"{launcher} ended early:\n{''.join(lines)}")
        return found

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT.format(imports=imports))
        command = [sys.executable, *launcher, "train.py"]
        start = time.perf_counter()
        job = subprocess.Popen(
            command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        try:
            victim = int(read_until(r"stepped (\d+)\n")[1])
            cold_start = time.perf_counter() - start
            read_until("training")
            memory = private_mib(int(read_until(READY)[1])) if is_warm else 0
            lines.clear()
            start = time.perf_counter()
            os.kill(victim, signal.SIGKILL)
            read_until("stepped")
            return Trial(cold_start, time.perf_counter() - start, memory)
        finally:
            job.terminate()
            job.communicate()


def measure(rounds: int = 3) -> list[list[str]]:
    rows = []
    for package, imports in IMPORTS.items():
        if importlib.util.find_spec(package) is None:
            continue
        launchers = {
            WARM: [*FABRIC, "--preload", package],
            "fabric run --no-warm-restart": [*FABRIC, "--no-warm-restart"],
            "torchrun": [*TORCHRUN, "--max-restarts", "1"],
        }
        trials: dict[str, list[Trial]] = {name: [] for name in launchers}
        for _ in range(rounds):
            for name, launcher in launchers.items():
                trials[name].append(trial(launcher, imports, name == WARM))
        for name, own in trials.items():
            ratio = statistics.median(
                one.restart / ours.cold_start for one, ours in zip(own, trials[WARM], strict=True)
            )
            times = [statistics.median(getattr(one, field) for one in own) for field in ("cold_start", "restart")]
            memory = f"{own[0].template_mib:.0f} MiB" if name == WARM else ""
            rows.append([package, name, *map(show_time, times), f"{ratio:.2f}", memory])
    return rows


if __name__ == "__main__":
    print(*measure(), sep="\n")
