"""From a Fabric's arguments, the command line and the launcher's variables to a bound strategy.

A setting may come from the script, from the options of `fabric run`, or from the launcher, which has already decided
how many ranks there are. Where two of them give a value they must agree: none silently overrides another. Lightning's
`LT_*` variables count as the script's, and replace its values, which the log says. Nothing here initializes a device
or communicates, so the process can still fork afterwards.
"""

import os
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fabric._comm.join import group
from fabric._core.config.settings import (
    LAUNCHER_DEVICE_MASK,
    PRECISIONS,
    TPU_DEVICE_TYPES,
    Config,
    as_list,
    choose,
    device_count,
    device_mask,
    variable_of,
)
from fabric._launch.detect.cluster import FABRIC_RUN, LAUNCH, SCRIPTS_GROUP, Cluster, sign_of_other_processes
from fabric.accelerators import Accelerator, accelerator_named
from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision
from fabric.strategies import Strategy, strategy_named


def resolve(accelerator: Any, strategy: Any, devices: Any, num_nodes: Any, precision: Any, plugins: Any) -> Strategy:
    """Check the arguments of `Fabric` against each other, the command line and the launcher."""
    if isinstance(strategy, Strategy) and strategy.fabric_arguments:
        from fabric._lightning_settings import with_strategys_arguments

        accelerator, devices, plugins = with_strategys_arguments(strategy, accelerator, devices, plugins)
    plugin, environment = _sort_plugins(plugins, precision)
    for name, value in (("accelerator", accelerator), ("strategy", strategy)):
        if isinstance(value, type):
            raise ConfigError(f"{name}={value.__name__} is a class. Give an instance: {value.__name__}().")
    config = Config.parse(
        accelerator=None if isinstance(accelerator, Accelerator) else accelerator,
        strategy=None if isinstance(strategy, Strategy) else strategy,
        devices=devices,
        num_nodes=num_nodes,
        precision=precision if plugin is None else plugin.precision,
    )
    wants_one_device = isinstance(strategy, Strategy) and strategy.is_single_device
    if any(variable_of(setting) in os.environ for setting in asdict(config)):
        from fabric._lightning_settings import with_variables

        config = with_variables(config, accelerator, strategy, plugin)
    if wants_one_device:
        config = _on_one_device(config, strategy.device)

    # `job` is what launched this process. `cluster` is the same, unless this Fabric does not run on that job's ranks.
    job = group.find_cluster()
    if environment is not None:
        from fabric.plugins.environments.cluster_environment import cluster_of

        job = cluster_of(environment, job, _device_count(config), config.num_nodes)
    beside_gpus = _is_cpu_fabric_in_gpu_job(accelerator, config)
    cluster = None if job is None or _runs_alone(job, wants_one_device, config, beside_gpus) else job
    if cluster is not None and not beside_gpus:
        config = config.with_command_line()
        _check_instances(config, accelerator, strategy)
        if _script_chooses_size(cluster, config):
            cluster = None

    if not isinstance(accelerator, Accelerator):
        needs_xla = (strategy.name if isinstance(strategy, Strategy) else config.strategy) in ("xla", "xla_fsdp")
        accelerator = accelerator_named(config.accelerator or ("xla" if needs_xla else None))
    if accelerator.name == "xla" and cluster is not None:
        _check_one_process(cluster)
        cluster = None  # the XLA runtime knows the job, and its strategy starts the ranks

    devices_in = None
    if cluster is not None and cluster.partial_layout is not None:
        cluster = _guess_from_arguments(cluster, config)
        devices_in = partial(_devices_in_job, accelerator, config)
    if cluster is not None:
        parallel_devices = _devices_in_job(accelerator, config, cluster)
    elif job is not None and config.devices == 1 and accelerator.name not in ("cpu", "xla"):
        own_index = job.ranks.local_rank % max(accelerator.auto_device_count(), 1)
        parallel_devices = accelerator.devices((own_index,))
    else:
        parallel_devices = accelerator.devices(config.devices or -1)

    if not isinstance(strategy, Strategy):
        world_size = cluster.ranks.world_size if cluster else len(parallel_devices) * (config.num_nodes or 1)
        strategy = strategy_named(config.strategy, accelerator, world_size, launched=cluster)
    precision_name: Any = config.precision
    precision = Precision(precision_name) if plugin is None else plugin
    accelerator.check_precision(precision.precision)
    strategy.bind(accelerator, precision, parallel_devices, config.num_nodes or 1, cluster, devices_in)
    if job is None and accelerator.name != "xla" and not wants_one_device:
        _refuse_separate_jobs(strategy)
    return strategy


def _sort_plugins(plugins: Any, precision: Any) -> tuple[Precision | None, Any]:
    given = as_list(plugins)
    if not given:
        return None, None
    from fabric.plugins.environments.cluster_environment import describes_cluster

    precisions = [plugin for plugin in given if isinstance(plugin, Precision)]
    environments = [plugin for plugin in given if describes_cluster(plugin)]
    if len(precisions) > 1 or len(environments) > 1 or len(precisions) + len(environments) != len(given):
        raise ConfigError(
            f"plugins={plugins!r} is not valid: give at most one fabric.plugins.Precision and one ClusterEnvironment, "
            "as instances. An fsspec URL takes the place of a CheckpointIO."
        )
    plugin = precisions[0] if precisions else None
    if plugin and precision is not None:
        names = {choose("precision", name, PRECISIONS) for name in (precision, plugin.precision)}
        if len(names) > 1:
            raise ConfigError(f"precision={precision!r} contradicts plugins={plugin!r}. Give one of them.")
    return plugin, environments[0] if environments else None


def _refuse_separate_jobs(strategy: Strategy) -> None:
    sign = sign_of_other_processes()
    if sign is None or strategy.ranks.num_nodes > 1:
        return
    is_only_process = "LOCAL_RANK" not in os.environ and os.environ.get("NODE_RANK", "0") == "0"
    if is_only_process and sign == f"WORLD_SIZE={strategy.world_size}":
        return  # it counts the ranks that this process will start
    raise ConfigError(
        f"{sign} shows that a launcher has started several processes, but not how they form a job, so each would "
        "train on its own as rank 0. To train together, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT in each, or "
        "pass a ClusterEnvironment in `plugins`. With one process on each machine, pass `num_nodes` and `devices`. "
        f"For a job of its own, unset {sign.partition('=')[0]}."
    )


def _device_count(config: Config) -> int | None:
    """How many devices were asked for, or None for "auto" and "all"."""
    return None if config.devices is None or config.devices == -1 else device_count(config.devices)


def _on_one_device(config: Config, device: torch.device | None) -> Config:
    """The settings that a `SingleDeviceStrategy` implies."""
    if (_device_count(config) or 1) > 1 or (config.num_nodes or 1) > 1:
        raise ConfigError(
            f"SingleDeviceStrategy cannot use devices={config.devices} on {config.num_nodes or 1} node(s). Use 'ddp'."
        )
    if device is None:
        return config if isinstance(config.devices, tuple) else replace(config, devices=1)
    if config.accelerator not in (None, device.type) and (config.accelerator, device.type) != ("tpu", "xla"):
        raise ConfigError(
            f"accelerator={config.accelerator!r} contradicts the strategy's device {device}. Give one of them."
        )
    devices = 1 if device.type == "cpu" else (device.index or 0,)
    return replace(config, accelerator=config.accelerator or device.type, devices=devices)


def _is_cpu_fabric_in_gpu_job(accelerator: Any, config: Config) -> bool:
    """Whether this is a second Fabric, on the CPU. The command line then describes the first one, not this."""
    name = accelerator.name if isinstance(accelerator, Accelerator) else config.accelerator
    if name != "cpu" or not (dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_backend() not in ("gloo", "cpu:gloo", "mpi")


def _runs_alone(job: Cluster, wants_one_device: bool, config: Config, beside_gpus: bool) -> bool:
    """Whether the script asks for a Fabric of one rank inside a larger job."""
    if wants_one_device:
        return job.ranks.world_size > 1
    is_second_fabric = beside_gpus or job.launcher == LAUNCH
    return is_second_fabric and config.devices == 1 and job.ranks.local_size > 1


def _check_instances(config: Config, accelerator: Any, strategy: Any) -> None:
    """An object in the script must be of the kind that the command line names. Merging them raises if it is not."""
    if isinstance(accelerator, Accelerator) and config.accelerator:
        is_tpu = config.accelerator == "tpu" and accelerator.name in TPU_DEVICE_TYPES
        if not is_tpu:
            Config(accelerator=accelerator.name).with_command_line()
    if isinstance(strategy, Strategy) and config.strategy and config.strategy.removesuffix("_spawn") != strategy.name:
        Config(strategy=strategy.name).with_command_line()


def _script_chooses_size(cluster: Cluster, config: Config) -> bool:
    """`fabric run` without --devices starts one process, and leaves the number of ranks to the script."""
    if cluster.launcher != FABRIC_RUN or cluster.ranks.world_size > 1:
        return False
    if Config().with_command_line().devices is not None:
        return False
    return config.devices is not None and device_count(config.devices) != 1


def _check_one_process(cluster: Cluster) -> None:
    if cluster.ranks.local_size > 1:
        raise ConfigError(
            f"{cluster.launcher} has started {cluster.ranks.local_size} processes on this machine, but XLA starts its "
            "own from one. Use `fabric run --accelerator tpu`, or plain `python`, once on each machine."
        )


def _guess_from_arguments(cluster: Cluster, config: Config) -> Cluster:
    """Until the ranks have met, the script's `devices` and `num_nodes` are the best guess at an unstated layout."""
    stated, ranks, asked = cluster.partial_layout, cluster.ranks, _device_count(config)
    assert stated is not None
    if asked is None and config.num_nodes is None:
        return cluster
    if asked == 1 and stated.local_rank is None and stated.local_size is None:
        stated = replace(stated, local_size=1)  # each process counts as a machine, wherever it runs
    guess = stated.guess(ranks.global_rank, ranks.world_size, asked or ranks.world_size // (config.num_nodes or 1))
    return replace(cluster, ranks=guess, partial_layout=stated)


def _devices_in_job(accelerator: Accelerator, config: Config, cluster: Cluster) -> list[torch.device]:
    """One device for each rank of this machine."""
    ranks, asked = cluster.ranks, _device_count(config)
    if cluster.partial_layout is not None:  # a guess is no ground for an error, so the check waits for the truth
        present = accelerator.devices(config.devices if isinstance(config.devices, tuple) else -1)
        return [present[index % len(present)] for index in range(ranks.local_size)]
    if cluster.launcher == SCRIPTS_GROUP:  # whose size the script has chosen itself
        local_size = max(asked or 1, ranks.local_size)
    elif asked in (None, ranks.local_size) and config.num_nodes in (None, ranks.num_nodes):
        local_size = ranks.local_size
    else:
        raise ConfigError(
            f"{cluster.launcher} has started {ranks.local_size} rank(s) on each of {ranks.num_nodes} machine(s), but "
            f"the script asks for devices={asked or 'auto'} and num_nodes={config.num_nodes or 1}. Start one task for "
            "each device (for srun: --ntasks-per-node), or leave those arguments out."
        )
    if local_size > 1 and _sees_only_its_own_device(accelerator, cluster):
        return accelerator.devices(1) * local_size
    return accelerator.devices(config.devices if isinstance(config.devices, tuple) else local_size)


def _sees_only_its_own_device(accelerator: Accelerator, cluster: Cluster) -> bool:
    """Whether each rank was given a single device, which it calls 0, as `srun --gpus-per-task=1` does."""
    if accelerator.name in ("cpu", "mps") or accelerator.auto_device_count() != 1:
        return False
    # `fabric run` shows all its ranks the same devices. Unless the script has changed that, there is only one in all.
    return cluster.launcher != FABRIC_RUN or device_mask() != os.environ.get(LAUNCHER_DEVICE_MASK, "")
