"""Check as much as one GPU can show, in under ten minutes: `python -m tests_fabric.one_gpu`, in a bare checkout.

It needs pytest and fabric's own dependencies, and uses pytest-xdist, pytest-timeout and transformers where they are
installed. To rehearse it with no GPU: `python -m tests_fabric.gpusim --devices 1 -m tests_fabric.one_gpu --minutes 30`.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCTOR = ["-m", "fabric", "doctor", "--train", "--accelerator", "cuda"]
SECONDS_TO_STOP = 10
MOST_WORKERS = 8


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]
    """Of Python."""
    ends_by: float
    """The part of the whole time by which it must have ended. Time that a stage leaves goes to the next."""


def stages():
    meshes = ["--strategy", "replicate=2", "--strategy", "tensor=2,context=2"]
    return [
        Stage("each strategy and precision on one rank, over NCCL", [*DOCTOR, "--devices", "1"], 0.2),
        Stage("ZeRO, FSDP and the mesh on two ranks, over gloo", [*DOCTOR, "--devices", "0,0"], 0.4),
        Stage("meshes of two axes on four ranks, over gloo", [*DOCTOR, "--devices", "0,0,0,0", *meshes], 0.5),
        Stage("the CUDA tests, with inductor, CUDA graphs and transformers", pytest_arguments(), 1.0),
    ]


def pytest_arguments():
    """With `-ra`, the summary names each failure, and gives the place and the reason of each skip."""
    arguments = ["-m", "pytest", "-m", "cuda", "-q", "-ra", "--tb=short", "-p", "no:cacheprovider"]
    workers = min(os.cpu_count() // 2, MOST_WORKERS)
    if workers > 1 and importlib.util.find_spec("xdist"):
        arguments += ["-n", str(workers)]
    if importlib.util.find_spec("pytest_timeout"):
        arguments += ["--timeout", "180"]
    return arguments


def run(arguments, seconds):
    """Run Python with its output shown, and say how it ended. Once out of time, it gets Ctrl-C, then SIGKILL."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env, start_new_session=True)
    try:
        return f"FAILED with status {process.returncode}" if process.wait(seconds) else "ok"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_all(stages, seconds):
    """Run every stage, whatever becomes of the others, and return whether all have passed."""
    start, lines, results = time.monotonic(), [], []
    for stage in stages:
        print(f"\n=== {stage.name}: python {' '.join(stage.arguments)}", flush=True)
        began = time.monotonic()
        results.append(run(stage.arguments, start + stage.ends_by * seconds - began))
        lines.append(f"{time.monotonic() - began:4.0f} s  {stage.name}: {results[-1]}")
    print("\n=== summary", *lines, sep="\n")
    return set(results) == {"ok"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all stages together")
    minutes = parser.parse_args().minutes
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running stage is ended too
    passed = run_all(stages(), 60 * minutes)
    if not importlib.util.find_spec("transformers"):
        print("Not checked: a transformers model, since transformers is not installed.")
    if "GPUSIM_TYPE" in os.environ:
        print("Not checked: inductor and CUDA graphs, which the simulator does not have.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
