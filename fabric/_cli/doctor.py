"""`fabric doctor`: what is installed, what it can run on, and whether ranks can communicate and train."""

import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from fabric._core.config.optional import installed_version
from fabric._launch.detect.cluster import detect
from fabric._launch.detect.cores import usable_cores
from fabric._version import __version__
from fabric.errors import ConfigError

_OLDEST_TORCH = (2, 9)
_OLDEST_TORCH_FOR_TORCH_TPU = (2, 11)
_ROUNDS = 50


@click.command()
@click.option("--train", is_flag=True, help="Train a tiny model under each strategy and precision, and check it.")
@click.option("--accelerator", metavar="NAME", help="Train on this kind of device, not on the fastest.")
@click.option("--devices", metavar="N", help="Train on a count of devices or on indices. By default all, or two CPUs.")
@click.option("--strategy", metavar="NAME", multiple=True, help="Train only under this one. It can be repeated.")
@click.option("--precision", metavar="NAME", multiple=True, help="Train only in this one. It can be repeated.")
@click.option("--time-limit", type=click.IntRange(1), metavar="SECONDS", help="For a row: 60, or 300 on a TPU.")
def doctor(train: bool, **options: Any) -> None:
    """Check this machine, and name the fix for whatever is wrong."""
    if not train and (given := [name for name, value in options.items() if value]):
        raise click.UsageError(f"--{given[0].replace('_', '-')} is an option of --train. Add that, or leave it out.")
    problems = _show({"fabric": _fabric, "torch": _torch, "torch_xla": _torch_xla, "torch_tpu": _torch_tpu})
    if not train:
        problems += _show({"devices": _devices, "cluster": _cluster, "two ranks": _two_ranks})
    elif not problems:  # the cluster's line is left out, since it may name a host
        problems += _show({"devices": partial(_devices, leave_tpu_free=True)})
        problems += _train(**options)
    click.echo(f"{problems} problem(s) found." if problems else "No problems found.")
    sys.exit(1 if problems else 0)


def _show(checks: dict[str, Callable[[], str]]) -> int:
    """Print a line for each check, and return how many have failed."""
    problems = 0
    for name, check in checks.items():
        try:
            click.echo(f"{name:11}{check()}")
        except Exception as error:
            problems += 1
            click.echo(f"{name:11}PROBLEM: {error}")
    return problems


def _train(
    accelerator: str | None,
    devices: str | None,
    strategy: tuple[str, ...],
    precision: tuple[str, ...],
    time_limit: int | None,
) -> int:
    from fabric._cli.self_test import runner
    from fabric.accelerators import accelerator_named

    chosen = accelerator_named(None if accelerator == "auto" else accelerator)
    return runner.run(chosen, devices, strategy, precision, time_limit)


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def _fabric() -> str:
    if other := installed_version("fabric"):
        raise ConfigError(
            f"the SSH tool `fabric` {other} is installed too, and has the same import name. "
            "Run `pip uninstall fabric`, and install torch-fabric again."
        )
    return f"{__version__}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def _torch() -> str:
    version = installed_version("torch")
    if version is None or _major_minor(version) < _OLDEST_TORCH:
        raise ConfigError(f"torch is {version or 'not installed'}. Run `pip install 'torch>=2.9'`.")
    return version


def _torch_xla() -> str:
    """Compares versions alone: importing a torch_xla that does not match crashes, and one that does may go online."""
    version, torch = installed_version("torch_xla"), installed_version("torch")
    if version and torch and _major_minor(version) != _major_minor(torch):
        wanted = ".".join(map(str, _major_minor(version)))
        raise ConfigError(
            f"torch_xla {version} needs torch {wanted}, not {torch}. Run `pip install 'torch=={wanted}.*'`."
        )
    return version or "not installed (for TPUs on torch 2.9)"


def _torch_tpu() -> str:
    version, torch = installed_version("torch_tpu"), installed_version("torch")
    if version and torch and _major_minor(torch) < _OLDEST_TORCH_FOR_TORCH_TPU:
        raise ConfigError(f"TorchTPU {version} needs torch 2.11 or later, not {torch}. Run `pip install -U torch`.")
    return version or "not installed (for TPUs on torch 2.11 and later)"


def _devices(leave_tpu_free: bool = False) -> str:
    import torch

    from fabric.accelerators import CUDAAccelerator, accelerator_named

    has_nvidia_gpu = os.path.exists("/dev/nvidia0") and "CUDA_VISIBLE_DEVICES" not in os.environ
    if has_nvidia_gpu and not CUDAAccelerator.is_available():
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise ConfigError(
            f"there is an NVIDIA GPU, but torch {build} and cannot use it. "
            "Install a torch build for the CUDA version that `nvidia-smi` shows."
        )
    found = [f"{usable_cores()} CPU core(s)"]
    accelerator = accelerator_named(None)
    if accelerator.name == "xla":
        found.append("a TPU (xla)")  # counting its chips would import torch_xla
    elif accelerator.name == "tpu" and leave_tpu_free:
        found.append("a TPU (tpu)")  # asking for its name may start the runtime, and one process at a time can hold it
    elif accelerator.name == "mps":
        found.append("Apple GPU (mps)")
    elif accelerator.name != "cpu":
        models = Counter(accelerator.model(device) for device in accelerator.devices(-1))
        found += [f"{count} x {model} ({accelerator.name}, {accelerator.backend})" for model, count in models.items()]
    return ", ".join(found)


def _cluster() -> str:
    cluster = detect()
    if cluster is None:
        return "a SLURM allocation, outside srun" if "SLURM_JOB_ID" in os.environ else "none"
    ranks = cluster.ranks
    found = f"{cluster.launcher}: rank {ranks.global_rank} of {ranks.world_size} on {ranks.num_nodes} machine(s)"
    if ranks.world_size > 1 and None in (cluster.address, cluster.port):
        raise ConfigError(f"{found}, with no rendezvous address. Set MASTER_ADDR and MASTER_PORT on every rank.")
    return found + (f", rendezvous at {cluster.address}:{cluster.port}" if ranks.world_size > 1 else "")


def _two_ranks() -> str:
    from fabric.accelerators import accelerator_named
    from fabric.fabric import Fabric

    if detect() is not None:
        return "not tried inside a job"
    accelerator = accelerator_named(None)
    # A fork is quicker, but is not safe after asking the devices for their names.
    strategy = "ddp_fork" if accelerator.name == "cpu" and sys.platform == "linux" else "ddp_spawn"
    # A TPU runs only in groups of the sizes that its wiring allows, and two may not be one of them.
    has_two = accelerator.name not in ("tpu", "xla") and accelerator.auto_device_count() > 1
    try:
        job = Fabric(accelerator=accelerator.name if has_two else "cpu", devices=2, strategy=strategy)
        return str(job.launch(_time_all_reduce))
    except Exception as error:
        raise ConfigError(
            f"{error}\nUnset GLOO_SOCKET_IFNAME, NCCL_SOCKET_IFNAME and MASTER_PORT, and allow connections on loopback."
        ) from None


def _time_all_reduce(job: Any) -> str:
    import torch

    values = torch.full((2**18,), float(job.global_rank), device=job.device)
    if not job.all_reduce(values).eq(0.5).all():
        raise RuntimeError("the mean of 0 and 1 came out wrong.")
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        job.all_reduce(values)
    job.accelerator.wait(job.device)
    milliseconds = (time.perf_counter() - start) / _ROUNDS * 1e3
    return f"an all-reduce of 1 MiB takes {milliseconds:.2f} ms on {job.device.type}, over {job.strategy.comm.name}"
