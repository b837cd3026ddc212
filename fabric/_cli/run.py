"""`fabric run`: from the command line to a checked job."""

import importlib.machinery
import importlib.util
import os
import sys
from dataclasses import replace
from typing import Any

import click
from typing_extensions import override

from fabric._core.config.optional import installed_version
from fabric._core.config.settings import LAUNCHER_DEVICE_MASK, PRECISIONS, Config, device_count, device_mask
from fabric._core.process import exit_hooks
from fabric.errors import ConfigError

_JOB_OPTIONS = (
    "accelerator",
    "strategy",
    "devices",
    "precision",
    "num-nodes",
    "node-rank",
    "main-address",
    "main-port",
)
_SPELLINGS = {f"--{spelling}" for name in _JOB_OPTIONS for spelling in (name, name.replace("-", "_"))}
ACCEPT_UNDERSCORES = {"token_normalize_func": lambda name: name.replace("_", "-")}


class ScriptCommand(click.Command):
    """Finds where the script's own arguments begin, so that click never reads them."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options_here = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        flags = [name for option in options_here if option.is_flag for name in option.opts]
        start = 0
        while start < len(args) and args[start].startswith("-") and args[start] not in ("-m", "--"):
            takes_no_further_word = "=" in args[start] or args[start].replace("_", "-") in flags
            start += 1 if takes_no_further_word else 2
        options, rest = args[:start], args[start:]
        if rest[:1] == ["--"]:
            return super().parse_args(ctx, args)
        target_length = 2 if rest[:1] == ["-m"] else 1
        target, script_args = rest[:target_length], rest[target_length:]
        if not options:
            options, script_args = _split_off_job_options(script_args)
        return super().parse_args(ctx, [*options, "--", *target, *script_args])


def _split_off_job_options(args: list[str]) -> tuple[list[str], list[str]]:
    """Lightning also takes its options after the script, as in `fabric run train.py --devices 2`."""
    options: list[str] = []
    script_args: list[str] = []
    words = iter(args)
    for word in words:
        if word == "--":
            script_args.extend(words)
        elif word.split("=")[0] not in _SPELLINGS:
            script_args.append(word)
        elif "=" in word:
            options.append(word)
        else:
            options += [word, next(words, "")]
    return options, script_args


def _parse_num_nodes(context: click.Context, option: click.Parameter, text: str | None) -> int | range | None:
    if text is None:
        return None
    least, colon, most = text.partition(":")
    positive: click.ParamType = click.IntRange(1)
    smallest: int = positive.convert(least, option, context)
    if not colon:
        return smallest
    if not most.isdecimal() or int(most) < smallest:
        raise click.BadParameter(f"{text!r} is not a range. Give the fewest and the most machines, such as 2:4.")
    return range(smallest, int(most) + 1)


@click.command(cls=ScriptCommand, context_settings=ACCEPT_UNDERSCORES)
@click.option("--accelerator", metavar="NAME", help="auto, cpu, cuda, mps, tpu, xla, xpu, npu and so on.")
@click.option("--strategy", metavar="NAME", help="ddp, ddp_sharded, fsdp and so on, or sizes such as tensor=2.")
@click.option("--devices", metavar="N", help="Per machine: a count, -1 or auto for all, or indices such as 0,1.")
@click.option("--precision", metavar="NAME", help=f"One of {', '.join(PRECISIONS)}.")
@click.option("--num-nodes", metavar="N", callback=_parse_num_nodes, help="How many machines, or a range such as 2:4.")
@click.option("--node-rank", type=click.IntRange(0), help="This machine's index, from 0.")
@click.option("--main-address", metavar="HOST", default="127.0.0.1", help="The first machine, if there are several.")
@click.option("--main-port", type=click.IntRange(1, 65535), help="A free one on one machine, else 29400.")
@click.option("--max-restarts", type=click.IntRange(0), default=0, help="Start all ranks again after a failure.")
@click.option(
    "--grace-period", type=click.FloatRange(0), default=120.0, show_default=True, help="Seconds to end after a signal."
)
@click.option("--preload", metavar="MODULES", multiple=True, help="Keep these imported for a restart, as torch is.")
@click.option("--no-warm-restart", is_flag=True, help="Keep nothing imported: restart as slowly as the job started.")
@click.option("--log-dir", metavar="DIR", help="Also add each rank's output to DIR/rankN.log.")
@click.option("--tag-output", is_flag=True, help="Put the rank before each line of output.")
@click.argument("target", nargs=-1, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def run(
    target: tuple[str, ...],
    num_nodes: int | range | None,
    node_rank: int | None,
    main_address: str,
    main_port: int | None,
    max_restarts: int,
    grace_period: float,
    preload: tuple[str, ...],
    no_warm_restart: bool,
    log_dir: str | None,
    tag_output: bool,
    **options: Any,
) -> None:
    """Run a script on one device or many.

    Everything after the script goes to the script. If no option comes before the script, the first eight options
    below may also follow it, up to a `--`.
    """
    from fabric._launch.restart.loop import run as run_job
    from fabric._launch.restart.rounds import Options
    from fabric._launch.supervise.output import Output

    is_elastic = isinstance(num_nodes, range)
    config = Config.parse(**options, num_nodes=None if is_elastic else num_nodes)
    check_target(target)
    _check_node_rank(node_rank, num_nodes)
    wants_all = options["devices"] is not None and config.devices in (None, -1)
    config, local_size = _prepare_devices(config, wants_all, is_elastic)
    if num_nodes is None:
        _refuse_separate_jobs(local_size)

    modules = _modules_to_preload(preload, target)
    env = {**config.environment(), LAUNCHER_DEVICE_MASK: device_mask()}
    address = main_address.strip("[]")
    job = Options(local_size, num_nodes or 1, node_rank or 0, address, main_port, max_restarts, grace_period)
    failure = run_job(target, env, job, Output(log_dir, tag_output), None if no_warm_restart else modules)
    if failure:
        failure.show()
    if is_elastic and failure:  # a thread may be inside the store, and would abort an interpreter that is exiting
        exit_hooks.flush()
        os._exit(failure.status)
    if failure:
        sys.exit(failure.status)


def _check_node_rank(node_rank: int | None, num_nodes: int | range | None) -> None:
    if node_rank is None:
        return
    if isinstance(num_nodes, range):
        raise ConfigError(
            f"--node-rank {node_rank} cannot be used with --num-nodes {num_nodes[0]}:{num_nodes[-1]}, where machines "
            "are numbered anew as they come and go. Leave it out."
        )
    if node_rank >= (num_nodes or 1):
        raise ConfigError(f"--node-rank {node_rank} is not below --num-nodes {num_nodes or 1}. Machines count from 0.")


def _refuse_separate_jobs(local_size: int) -> None:
    from fabric._launch.detect.cluster import detect, sign_of_other_processes

    try:
        outer = detect()
    except ConfigError:  # an outer launcher's variables need not be valid for this job
        return
    sign = sign_of_other_processes()
    if outer is not None and outer.ranks.world_size > 1:
        fact = f"This command is one of {outer.ranks.world_size} processes that {outer.launcher} has started"
    elif sign not in (None, f"WORLD_SIZE={local_size}"):
        fact = f"{sign} shows that this command is one of several processes"
    else:
        return
    raise ConfigError(
        f"{fact}, and each would run a job of its own. For one job, give --num-nodes, --node-rank and --main-address. "
        "For separate jobs, give --num-nodes 1."
    )


def _modules_to_preload(preload: tuple[str, ...], target: tuple[str, ...]) -> list[str]:
    modules = [name.strip() for names in preload for name in names.split(",")]
    folder = os.getcwd() if target[0] == "-m" else os.path.dirname(os.path.realpath(target[0]))
    for name in modules:
        if not _is_importable(name, folder):
            raise ConfigError(f"--preload {name!r} names no module. Install it, and give the name that `import` takes.")
    return modules


def _is_importable(module: str, folder: str) -> bool:
    package = module.split(".")[0]
    is_in_folder = importlib.machinery.PathFinder.find_spec(package, [folder])
    return bool(package and (is_in_folder or importlib.util.find_spec(package)))


def _prepare_devices(config: Config, wants_all: bool, is_elastic: bool) -> tuple[Config, int]:
    """The settings with "all devices" counted, and how many processes to start. Imports torch only if needed."""
    if is_elastic:
        if config.accelerator in ("tpu", "xla") or config.strategy in ("xla", "xla_fsdp"):
            raise ConfigError(
                "The machines of a TPU are fixed by its wiring. Give --num-nodes one number, not a range."
            )
        config = replace(config, devices=config.devices or 1)  # a round of one machine must not leave it to the script
    # torch_xla starts its own process for each device, from the one that is started here.
    if config.accelerator == "xla" or config.strategy in ("xla", "xla_fsdp"):
        return config, 1
    may_be_tpu = config.accelerator == "tpu" or (config.accelerator is None and installed_version("torch_tpu"))
    if not wants_all and not may_be_tpu:
        return config, device_count(config.devices or 1)

    from fabric.accelerators import accelerator_named

    accelerator = accelerator_named(config.accelerator)
    if accelerator.name == "xla":
        return config, 1
    if wants_all:
        config = replace(config, devices=len(accelerator.devices(-1)))
    local_size = device_count(config.devices or 1)
    accelerator.before_launch(local_size, config.num_nodes or 1)
    return config, local_size


def check_target(target: tuple[str, ...]) -> None:
    if target in ((), ("-m",)):
        raise ConfigError("There is nothing to run. Give a script, as in `fabric run train.py`, or -m and a module.")
    if target[0] == "-m":
        if not _is_importable(target[1], os.getcwd()):
            raise ConfigError(f"There is no module {target[1]!r}. Install it, or run from the folder that holds it.")
    elif not os.path.isfile(target[0]):
        raise ConfigError(
            f"The script {target[0]!r} is not a file in {os.getcwd()}. Check its path, or use -m for a module."
        )
