"""What the user asked for, in code and on the command line, as one checked value.

`fabric run` uses this file before it starts any rank, so torch is imported only to check an unfamiliar device name.
"""

import difflib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from fabric.errors import ConfigError

ACCELERATORS = ("auto", "cpu", "cuda", "mps", "tpu", "xla")
TPU_DEVICE_TYPES = ("tpu", "xla")  # under TorchTPU and under torch_xla
PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "fp8-mixed")
PrecisionName = Literal[
    "32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "fp8-mixed",
    "32", "64", "16", "bf16", 32, 64, 16,
]  # fmt: skip
STRATEGIES = (
    *("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_spawn", "ddp_fork", "ddp_notebook"),
    *("ddp_sharded", "ddp_sharded_spawn", "fsdp", "slowmo", "horovod", "xla", "xla_fsdp"),
)
# Lightning's names for what has another name here. They are accepted, but not offered.
_ONE_XLA_DEVICE = ("single_xla", "single_tpu")
LIGHTNINGS_STRATEGIES = (
    *("fsdp_cpu_offload", *_ONE_XLA_DEVICE, "deepspeed", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"),
    *("deepspeed_stage_1_offload", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload"),
)
_ALIASES = {
    "accelerator": {"gpu": "cuda"},
    "strategy": {"zero": "ddp_sharded"},
    "precision": {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"},
}
# Advice for names that are valid in Lightning, or on another machine, by prefix.
_HINTS = {
    "xpu": "This build of torch has no XPU support: install Intel's build, or use accelerator='cpu'.",
    "npu": "No such device is registered with torch: install its package, such as torch_npu.",
    "deepspeed": "Use 'deepspeed_stage_1', 2 or 3, which may end in '_offload'. Nothing offloads to NVMe.",
    "single_": "Use strategy='auto' with devices=1.",
    "transformer-engine": "Use 'fp8-mixed', which trains with torchao's float8 linear layers.",
}
_COMMAND_LINE = "FABRIC_OPTIONS"
_MIRRORED = "FABRIC_MIRRORED_OPTIONS"
LAUNCHER_DEVICE_MASK = "FABRIC_DEVICE_MASK"
"""The variable in which `fabric run` passes its own `device_mask()` to the ranks."""

Devices = int | tuple[int, ...]
"""A count (-1 for all), or device indices."""


def choose(what: str, value: object, names: Collection[str]) -> str:
    """Return the one of `names` that `value` spells, whatever its case and surrounding spaces."""
    known = {name.lower(): name for name in names} | _ALIASES.get(what, {})
    word = str(value).strip().lower()
    if word in known:
        return known[word]
    hints = [hint for prefix, hint in _HINTS.items() if word.startswith(prefix)]
    hints += [f"Did you mean {near!r}?" for near in difflib.get_close_matches(word, known, n=1)]
    raise ConfigError(" ".join([f"{what}={value!r} is not known.", *hints[:1], f"Choose from: {', '.join(names)}."]))


def choose_accelerator(value: object) -> str:
    """Like `choose`, and also accepts the name of the device that is registered with `torch.accelerator`."""
    names = list(ACCELERATORS)
    if str(value).strip().lower() not in (*names, *_ALIASES["accelerator"]):
        registered = registered_device_type()
        if registered is not None and registered not in names:
            names.append(registered)
    return choose("accelerator", value, names)


def choose_strategy(value: object) -> str:
    """Like `choose`, and also accepts the sizes of a mesh, which it returns in their standard form."""
    text = str(value).strip().lower()
    if text in (*STRATEGIES, *LIGHTNINGS_STRATEGIES):
        return text
    from fabric._core.config.mesh_sizes import AXES, parse_sizes, refuse_unsupported_axis, show_sizes

    if "=" in text:
        return show_sizes(parse_sizes(text))
    refuse_unsupported_axis(text)
    if text in (*AXES, "mesh"):
        raise ConfigError(f"strategy={value!r} needs sizes. Give them as in 'tensor=2' or 'shard=2,context=4'.")
    return choose("strategy", value, STRATEGIES)


def registered_device_type() -> str | None:
    """The type of device that `torch.accelerator` stands for, such as "cuda" or "npu". It may not be present."""
    import torch

    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def device_mask() -> str:
    """The variables that hide devices from this process, such as CUDA_VISIBLE_DEVICES, as text to compare."""
    names = [name for name in os.environ if name.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))]
    return " ".join(f"{name}={os.environ[name]}" for name in sorted(names))


def whole_number(what: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, provided that it is one, and at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{what}={value!r} is not valid. Give a whole number of {least} or more.")
    return int(value)


def parse_devices(value: Any) -> Devices | None:
    """Read a count or a list of indices, also from text. "auto" gives None."""
    found = value
    try:
        if isinstance(value, str):
            text = value.strip().lower()
            if text == "auto":
                return None
            if "," in text or text.startswith("["):
                found = [int(part) for part in text.strip("[]").rstrip(", ").split(",")]
            else:
                found = int(text)
        if isinstance(found, list | tuple | range) and found:
            return tuple(whole_number("devices", index, least=0) for index in found)
        return -1 if found == -1 else whole_number("devices", found)
    except ValueError:
        raise ConfigError(
            f"devices={value!r} is not valid. Give a count of 1 or more, -1 for all, 'auto', or indices such as [0, 1]."
        ) from None


def device_count(devices: Devices) -> int:
    """How many devices a count or a list names."""
    return devices if isinstance(devices, int) else len(devices)


def as_list(given: Any) -> list[Any]:
    """The items of an argument that takes none, one or a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def refuse_arguments(owner: str, given: Mapping[str, Any], hints: Mapping[str, str]) -> None:
    """Raise for the first keyword argument in `given`, with the hint for it if there is one."""
    for name in given:
        hint = hints.get(name, "Remove it; the manual's page 'From Lightning Fabric' lists what takes its place.")
        raise ConfigError(f"{owner} has no argument {name!r}. {hint}")


@dataclass(frozen=True)
class Config:
    """The settings of a job. None means that nobody chose."""

    accelerator: str | None = None
    strategy: str | None = None
    devices: Devices | None = None
    num_nodes: int | None = None
    precision: str | None = None

    @classmethod
    def parse(cls, accelerator: Any, strategy: Any, devices: Any, num_nodes: Any, precision: Any) -> "Config":
        """Check the values as a user typed them."""
        accelerator = "auto" if accelerator is None else choose_accelerator(accelerator)
        strategy = "auto" if strategy is None else choose_strategy(strategy)
        config = cls(
            accelerator=None if accelerator == "auto" else accelerator,
            strategy=None if strategy == "auto" else strategy,
            devices=None if devices is None else parse_devices(devices),
            num_nodes=None if num_nodes is None else whole_number("num_nodes", num_nodes),
            precision=None if precision is None else choose("precision", precision, PRECISIONS),
        )
        return config._on_one_xla_device() if strategy in _ONE_XLA_DEVICE else config

    def _on_one_xla_device(self) -> "Config":
        devices = self.devices or 1
        if self.accelerator not in (None, "tpu", "xla") or device_count(devices) != 1:
            raise ConfigError(
                f"strategy={self.strategy!r} runs on one XLA device, but accelerator={self.accelerator or 'auto'!r} "
                f"and devices={devices} were given. Use strategy='auto'."
            )
        return replace(self, accelerator=self.accelerator or "xla", strategy=None, devices=devices)

    def environment(self) -> dict[str, str]:
        """The variables through which `fabric run` hands its options to the script, and Lightning's for the same."""
        variables = {_COMMAND_LINE: json.dumps(asdict(self)), "LT_CLI_USED": "1"}
        mirrored = {variable_of(name): as_text(value) for name, value in asdict(self).items() if value is not None}
        if not mirrored:
            return variables
        return variables | mirrored | {_MIRRORED: json.dumps(mirrored_variables() | mirrored)}

    def with_command_line(self) -> "Config":
        """Add the options of `fabric run`. A value given in both places must agree."""
        given = Config.parse(**json.loads(os.environ[_COMMAND_LINE])) if _COMMAND_LINE in os.environ else Config()
        names = [field.name for field in fields(self)]
        return Config(**{name: _merge(name, getattr(self, name), getattr(given, name)) for name in names})


def mirrored_variables() -> dict[str, str]:
    """The `LT_*` variables that `fabric run` has set for scripts to read. They ask nothing of a Fabric."""
    return json.loads(os.environ.get(_MIRRORED, "{}"))


def variable_of(setting: str) -> str:
    """Lightning's environment variable for a setting."""
    return f"LT_{setting.upper()}"


def as_text(value: Any) -> str:
    """A value as it is typed on a command line."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) if len(value) > 1 else f"{value[0]},"
    return str(value)


def _merge(name: str, in_script: Any, on_command_line: Any) -> Any:
    """The value of one setting that may have been given in both places."""
    if in_script is None:
        return on_command_line
    if on_command_line is None or in_script == on_command_line:
        return in_script
    if name == "devices":
        # "All" agrees with anything, and a count with that many indices. The more specific value wins.
        if in_script == -1:
            return on_command_line
        if on_command_line == -1:
            return in_script
        if isinstance(on_command_line, tuple) and in_script == len(on_command_line):
            return on_command_line
        if isinstance(in_script, tuple) and on_command_line == len(in_script):
            return in_script
    raise ConfigError(
        f"The script asks for {name}={in_script!r}, but the command line for "
        f"--{name.replace('_', '-')} {on_command_line}. Make them equal, or give the value in one place only."
    )
