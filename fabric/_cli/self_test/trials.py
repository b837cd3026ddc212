"""Which strategies and precisions are tried on a machine, and which of them can share their processes."""

from collections.abc import Sequence
from dataclasses import dataclass

from fabric._core.config.settings import PRECISIONS, choose, parse_devices
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError

SINGLE = "single"
_IN_EVERY_PRECISION = (SINGLE, "ddp", "ddp_sharded", "fsdp", "xla", "xla_fsdp")
# The other strategies make process groups of their own in each trial, which cost seconds and memory under NCCL.
_USUAL_PRECISIONS = ("32-true", "bf16-mixed")


@dataclass(frozen=True)
class Trial:
    """One row of the table."""

    strategy: str
    precision: str


@dataclass(frozen=True)
class Group:
    """Trials that run one after another in the same processes."""

    accelerator: str
    devices: tuple[int, ...]
    """The index of each rank's device."""
    trials: tuple[Trial, ...]

    @property
    def processes(self) -> int:
        """How many to start. XLA starts its own from one."""
        return 1 if self.accelerator == "xla" else len(self.devices)


def plan_groups(
    accelerator: Accelerator, devices: str | None, strategies: Sequence[str], precisions: Sequence[str]
) -> list[Group]:
    """The trials for the command's options. No strategies, or no precisions, stands for all."""
    indices = _device_indices(accelerator, devices)
    possible = _strategies_for(accelerator.name, len(indices))
    for name in strategies:
        if name not in possible:
            raise ConfigError(
                f"--strategy {name} is not tried on {len(indices)} {accelerator.name} device(s). "
                f"Choose from: {' '.join(possible)}"
            )
    precisions = [choose("precision", name, PRECISIONS) for name in precisions]

    groups: dict[str, list[Trial]] = {}
    for strategy in dict.fromkeys(strategies or possible):
        # One device is tried apart, so that its rows do not depend on the ranks' communication. XLA's strategies each
        # start the runtime in their own way.
        runs_apart = accelerator.name == "xla" or (strategy == SINGLE and len(indices) > 1)
        usual = PRECISIONS if strategy in _IN_EVERY_PRECISION else _USUAL_PRECISIONS
        trials = [Trial(strategy, precision) for precision in precisions or usual]
        groups.setdefault(strategy if runs_apart else "together", []).extend(trials)
    return [
        Group(accelerator.name, indices[:1] if name == SINGLE else indices, tuple(trials))
        for name, trials in groups.items()
    ]


def _device_indices(accelerator: Accelerator, devices: str | None) -> tuple[int, ...]:
    wanted = parse_devices(devices or "auto") or (2 if accelerator.name == "cpu" else -1)
    return tuple(device.index or 0 for device in accelerator.devices(wanted))


def _strategies_for(device_type: str, ranks: int) -> list[str]:
    if device_type == "mps":  # it has no collectives
        return [SINGLE]
    if device_type == "xla":
        return [SINGLE, "xla", "xla_fsdp"] if ranks > 1 else [SINGLE]
    names = [SINGLE, "ddp", "ddp_sharded", "fsdp", "slowmo"]
    if device_type != "cpu":
        names.append("fsdp_cpu_offload")
    if ranks % 2 == 0:
        names += ["tensor=2", "context=2", "expert=2"]
    if ranks % 4 == 0:
        names += ["replicate=2", "tensor=2,context=2"]
    return names
