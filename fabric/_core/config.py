"""What the user asked for, in code and on the command line, as one checked value. Imports no torch."""

import difflib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from fabric.errors import ConfigError

ACCELERATORS = ("auto", "cpu", "cuda", "mps", "tpu", "xla")
PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true")
STRATEGIES = (
    *("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_spawn", "ddp_fork", "ddp_notebook"),
    *("ddp_sharded", "ddp_sharded_spawn", "fsdp", "slowmo", "horovod", "xla", "xla_fsdp"),
)
_ALIASES = {
    "accelerator": {"gpu": "cuda"},
    "strategy": {"zero": "ddp_sharded"},
    "precision": {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"},
}
# Lightning's names that have no counterpart here, by prefix.
_INSTEAD = {
    "deepspeed": "Use 'ddp_sharded' to shard optimizer state, or 'fsdp' to shard parameters too.",
    "fsdp_cpu_offload": "Pass FSDPStrategy(cpu_offload=True).",
    "single_": "Use strategy='auto' with devices=1.",
    "transformer-engine": "Use 'bf16-mixed', and convert the model with an fp8 library before set-up.",
}
_COMMAND_LINE = "FABRIC_OPTIONS"

Devices = int | tuple[int, ...]
"""A count (-1 for all), or device indices."""


def choose(what: str, value: object, names: Collection[str]) -> str:
    """Return the one of `names` that `value` spells, whatever its case and surrounding spaces."""
    known = {name.lower(): name for name in names} | _ALIASES.get(what, {})
    word = str(value).strip().lower()
    if word in known:
        return known[word]
    hints = [hint for prefix, hint in _INSTEAD.items() if word.startswith(prefix)]
    hints += [f"Did you mean {near!r}?" for near in difflib.get_close_matches(word, known, n=1)]
    raise ConfigError(" ".join([f"{what}={value!r} is not known.", *hints[:1], f"Choose from: {', '.join(names)}."]))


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
            listed = "," in text or text.startswith("[")
            found = [int(part) for part in text.strip("[]").rstrip(", ").split(",")] if listed else int(text)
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


def refuse_arguments(owner: str, given: Mapping[str, Any], hints: Mapping[str, str]) -> None:
    """Raise for the first keyword argument in `given`, with the hint for it if there is one."""
    for name in given:
        hint = hints.get(name, "Remove it; the migration page of the docs lists what takes its place.")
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

        def name(what: str, value: Any, names: tuple[str, ...]) -> str | None:
            chosen = None if value is None else choose(what, value, names)
            return None if chosen == "auto" else chosen

        return cls(
            name("accelerator", accelerator, ACCELERATORS),
            name("strategy", strategy, STRATEGIES),
            None if devices is None else parse_devices(devices),
            None if num_nodes is None else whole_number("num_nodes", num_nodes),
            name("precision", precision, PRECISIONS),
        )

    def environment(self) -> dict[str, str]:
        """The variable through which `fabric run` hands its options to the script."""
        return {_COMMAND_LINE: json.dumps(asdict(self))}

    def with_command_line(self) -> "Config":
        """Add the options of `fabric run`. A value given in both places must agree."""
        given = Config.parse(**json.loads(os.environ[_COMMAND_LINE])) if _COMMAND_LINE in os.environ else Config()
        merged = {}
        for field in fields(self):
            code, option = getattr(self, field.name), getattr(given, field.name)
            merged[field.name] = option if code is None else code
            if code is None or option is None or code == option:
                continue
            counted = field.name == "devices" and int in (type(code), type(option))
            if counted and (-1 in (code, option) or device_count(code) == device_count(option)):
                merged["devices"] = option if isinstance(option, tuple) or code == -1 else code
                continue
            raise ConfigError(
                f"The script asks for {field.name}={code!r}, but the command line for "
                f"--{field.name.replace('_', '-')} {option}. Make them equal, or give the value in one place only."
            )
        return Config(**merged)
