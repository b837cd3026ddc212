"""`fabric estimate`: the memory that a script would take on each rank, found without a device."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import click

from fabric._cli.run import ACCEPT_UNDERSCORES, ScriptCommand, check_target, run
from fabric._core.config.settings import Config
from fabric.errors import ConfigError, UsageError

_DOES_NOT_FIT = 3
_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def _parse_memory(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if match is None or match[2] not in _UNITS or not float(match[1]):
        raise click.BadParameter(f"{text!r} is not a size. Give a number and a unit, such as 80GB or 24GiB.")
    return int(float(match[1]) * _UNITS[match[2]])


@click.command(cls=ScriptCommand, context_settings=ACCEPT_UNDERSCORES)
@click.option("--strategy", "strategies", metavar="NAME", multiple=True, help="Give it several times to compare.")
@click.option("--memory", metavar="SIZE", callback=_parse_memory, help="Of one device, such as 80GB or 24GiB.")
def estimate(
    target: tuple[str, ...],
    strategies: tuple[str, ...],
    memory: int | None,
    num_nodes: int | range | None,
    **options: Any,
) -> None:
    """Estimate a script's peak memory on each GPU.

    The script runs for two optimizer steps in one process, with tensors that take no memory. The options are those of
    `fabric run`. With --memory, the exit status is 3 if any strategy does not fit.
    """
    fewest_nodes = num_nodes[0] if isinstance(num_nodes, range) else num_nodes
    accelerator, devices, precision = options["accelerator"], options["devices"], options["precision"]
    names: Sequence[str | None] = strategies or [None]
    configs = [Config.parse(accelerator, name, devices, fewest_nodes, precision) for name in names]
    if devices is not None and configs[0].devices in (None, -1):
        raise ConfigError(
            f"--devices {devices} would count the devices here. Give the number on each of the job's machines."
        )
    check_target(target)

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from fabric._estimate import dry_run
    from fabric._estimate.result import LEFT_OUT

    estimates = []
    for name, config in zip(names, configs, strict=True):
        try:
            estimates.append(dry_run.estimate(config, target))
        except UsageError as error:  # the other strategies may work
            script, under = target[1 if target[0] == "-m" else 0], f" under {name}" if name else ""
            click.echo(f"Error: The estimate cannot follow {script}{under}.\n{error}\n", err=True)
        else:
            click.echo(f"{estimates[-1].describe(name, memory)}\n")
    if estimates:
        click.echo(LEFT_OUT)
    if len(estimates) < len(configs):
        sys.exit(1)
    if memory is not None and not all(found.fits(memory) for found in estimates):
        sys.exit(_DOES_NOT_FIT)


estimate.params += [parameter for parameter in run.params if parameter.name != "strategy"]
