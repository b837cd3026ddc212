"""Start-up time: from the launch command to the end of the first step, and of `fabric --help`."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import ACCELERATE, LIGHTNING, OURS, PEERS, RAW, Row, interleave

SCRIPT = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
{setup}
backward(model(torch.ones(8)).sum())
optimizer.step()
print("stepped", flush=True)
"""
FABRIC = "from {} import Fabric; f = Fabric(); model, optimizer = f.setup(model, optimizer); backward = f.backward"
SETUPS = {
    RAW: "torch.distributed.init_process_group('gloo'); model = torch.nn.parallel.DistributedDataParallel(model); "
    "backward = torch.Tensor.backward",
    OURS: FABRIC.format("fabric"),
    LIGHTNING: FABRIC.format("lightning.fabric"),
    ACCELERATE: "from accelerate import Accelerator; owner = Accelerator(cpu=True); "
    "model, optimizer = owner.prepare(model, optimizer); backward = owner.backward",
}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
OPTIONS = ["run", "--devices", "2", "--accelerator", "cpu"]
LIGHTNING_COMMAND = ["-c", "from lightning.fabric.cli import _main; _main()"]
# On the CPU, Accelerate's own launcher starts several processes only through MPI.
LAUNCHERS = {
    RAW: TORCHRUN,
    OURS: ["-m", "fabric", *OPTIONS],
    LIGHTNING: [*LIGHTNING_COMMAND, *OPTIONS],
    ACCELERATE: TORCHRUN,
}
HELP = {
    RAW: ["-c", "import torch"],
    OURS: ["-m", "fabric", "--help"],
    LIGHTNING: [*LIGHTNING_COMMAND, "--help"],
    ACCELERATE: ["-m", "accelerate.commands.accelerate_cli", "--help"],
}


def measure() -> list[Row]:
    names, running = [RAW, OURS, *PEERS], []
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}

    def start(args: list[str], until: bytes | None) -> None:
        running.append(
            subprocess.Popen([sys.executable, *args], env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        )
        if until is None:
            running[-1].communicate()
        elif not any(until in line for line in running[-1].stdout):
            raise RuntimeError(f"{args} ended before its first step")

    def wait_for_exits() -> None:
        while running:
            process = running.pop()
            if process.returncode is None:
                process.communicate()

    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for number, name in enumerate(names):
            script = Path(folder, f"train{number}.py")
            script.write_text(SCRIPT.format(setup=SETUPS[name]))
            jobs[name] = partial(start, [*LAUNCHERS[name], str(script)], b"stepped")
        first_step = interleave(jobs, rounds=3, between=wait_for_exits)
        wait_for_exits()
    helps = interleave({name: partial(start, HELP[name], None) for name in names}, rounds=2)
    return [
        Row("fabric run to the end of a first step", "torchrun", *first_step),
        Row("fabric --help", "import torch", *helps),
    ]


if __name__ == "__main__":
    print(*measure(), sep="\n")
