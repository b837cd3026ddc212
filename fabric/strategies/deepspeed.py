"""Which strategy takes the place of each of DeepSpeed's stages, and of Lightning's `DeepSpeedStrategy`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fabric._core.config.settings import refuse_arguments
from fabric.errors import ConfigError
from fabric.strategies._zero import ZeROStrategy
from fabric.strategies.ddp import DDPStrategy
from fabric.strategies.fsdp import FSDPStrategy
from fabric.strategies.strategy import Strategy

_COMMON_ARGUMENTS = ("accelerator", "parallel_devices", "cluster_environment", "precision")
_STRATEGY_OPTIONS = ("process_group_backend", "timeout", *_COMMON_ARGUMENTS)
# With these values, each asks for what happens anyway.
_IMPLIED = {
    "offload_optimizer_device": "cpu",
    "offload_params_device": "cpu",
    "contiguous_gradients": True,
    "overlap_comm": True,
    "allgather_partitions": True,
    "reduce_scatter": True,
    "zero_allow_untested_optimizer": True,
    "loss_scale": 0,
    "initial_scale_power": 16,
    "partition_activations": False,
    "cpu_checkpointing": False,
    "exclude_frozen_parameters": False,
    "gradient_accumulation_steps": 1,
    "load_full_weights": False,
    "bf16": {"enabled": False},
    "fp16": {"enabled": False},
}
_NO_EFFECT_ON_TRAINING = (
    "logging_batch_size_per_gpu",
    "logging_level",
    "pin_memory",
    "steps_per_print",
    "train_micro_batch_size_per_gpu",
)
_NO_NVME = "There is no offloading to NVMe. Use offload_optimizer=True, which offloads to the CPU."
_HINTS = {
    **dict.fromkeys(("remote_device", "nvme_path", "offload_optimizer_device", "offload_params_device"), _NO_NVME),
    **dict.fromkeys(("bf16", "fp16"), "Pass `precision` to Fabric."),
    **dict.fromkeys(("optimizer", "scheduler"), "Build it in your script."),
    "gradient_accumulation_steps": "Divide the loss and step when one is due, with fabric.no_backward_sync().",
    "gradient_clipping": "Call fabric.clip_gradients().",
    "exclude_frozen_parameters": "Pass `filter` to fabric.save().",
    "partition_activations": "Use FSDPStrategy(activation_checkpointing_policy=...).",
}


def in_place_of_deepspeed(stage: int, offload: bool = False, **options: Any) -> Strategy:
    """ZeRO for stages 1 and 2, and FSDP for stage 3. Only FSDP can offload, so with `offload` it serves all three."""
    if stage not in (0, 1, 2, 3) or (offload and stage == 0):
        raise ConfigError(f"DeepSpeed's stage={stage!r} is not valid. Give 1, 2 or 3, or 0 without offloading.")
    strategy: Strategy
    if stage == 3 or offload:
        sharding = "FULL_SHARD" if stage == 3 else "SHARD_GRAD_OP"
        strategy = FSDPStrategy(sharding_strategy=sharding, cpu_offload=offload, **options)
    else:
        strategy = ZeROStrategy(**options) if stage else DDPStrategy(**options)
    strategy.stands_for = f"DeepSpeed stage {stage}{' with offloading' if offload else ''}"
    return strategy


class DeepSpeedStrategy(Strategy):
    """Constructs the strategy that takes the place of a DeepSpeed stage. DeepSpeed itself is not used.

    The result is no instance of this class, so a program's branches for DeepSpeed's engine and files are not taken.
    """

    def __new__(  # type: ignore[misc]
        cls,
        *,
        stage: int = 2,
        zero_optimization: bool = True,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        config: str | os.PathLike[str] | dict[str, Any] | None = None,
        **others: Any,
    ) -> Strategy:
        if cls is not DeepSpeedStrategy:
            raise ConfigError(f"{cls.__name__} subclasses DeepSpeedStrategy. Subclass ZeROStrategy or FSDPStrategy.")
        options = {name: others.pop(name) for name in _STRATEGY_OPTIONS if name in others}
        _refuse_the_rest("DeepSpeedStrategy", others)
        config = config or os.environ.get("PL_DEEPSPEED_CONFIG_PATH")
        if config is not None:
            return in_place_of_deepspeed(*_read_config(config), **options)
        offload = offload_optimizer or offload_parameters
        return in_place_of_deepspeed(stage if zero_optimization else 0, offload, **options)


def _read_config(config: str | os.PathLike[str] | dict[str, Any]) -> tuple[int, bool]:
    """The stage of a DeepSpeed configuration, and whether it offloads."""
    rest = dict(config) if isinstance(config, dict) else json.loads(Path(config).read_text())
    zero = _take_section(rest, "zero_optimization")
    stage = zero.pop("stage", 0)
    devices = {_take_section(zero, name).get("device") or "none" for name in ("offload_optimizer", "offload_param")}
    if "nvme" in devices:
        raise ConfigError(_NO_NVME)
    if unknown := devices - {"cpu", "none"}:
        raise ConfigError(f"DeepSpeed's config offloads to {unknown.pop()!r}. Give the device 'cpu' or 'none'.")
    _refuse_the_rest("DeepSpeedStrategy's config", rest | zero)
    return stage, "cpu" in devices


def _take_section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove a nested dict from a configuration, and return a copy of it."""
    section = config.pop(name, None) or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"DeepSpeed's config has {name}={section!r}. Give a dict of settings.")
    return dict(section)


def _refuse_the_rest(owner: str, given: dict[str, Any]) -> None:
    rest = {
        name: value
        for name, value in given.items()
        if name not in _NO_EFFECT_ON_TRAINING and value not in (None, _IMPLIED.get(name))
    }
    hints = dict.fromkeys(rest, "DeepSpeed's stages run as ZeRO or FSDP here, which have no such setting. Remove it.")
    refuse_arguments(owner, rest, hints | _HINTS)
