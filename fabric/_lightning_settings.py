"""Lightning's two further ways of giving a Fabric its settings: a strategy's arguments, and `LT_*` variables."""

import os
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from typing import Any

import torch

from fabric._core.config.settings import TPU_DEVICE_TYPES, Config, as_list, as_text, mirrored_variables, variable_of
from fabric._core.process.log import logger
from fabric.accelerators import Accelerator
from fabric.errors import ConfigError
from fabric.plugins.precision.precision import Precision
from fabric.strategies import SingleDeviceStrategy, Strategy


def with_strategys_arguments(strategy: Strategy, accelerator: Any, devices: Any, plugins: Any) -> tuple[Any, Any, Any]:
    """The Fabric's `accelerator`, `devices` and `plugins`, with those that were given to the strategy."""
    given = strategy.fabric_arguments
    in_fabric = Config.parse(_name_of(accelerator), None, devices, None, None)

    def check(name: str, ours: Any, *agreeing: Any) -> None:
        if ours not in (None, *agreeing):
            raise ConfigError(f"Fabric has {name}={ours!r}, but its strategy has {agreeing[0]!r}. Give one of them.")

    if "accelerator" in given:
        accelerator = given["accelerator"]
        name = Config.parse(_name_of(accelerator), None, None, None, None).accelerator
        check("accelerator", in_fabric.accelerator, name, "tpu" if name == "xla" else name)
    if listed := [torch.device(device) for device in given.get("parallel_devices", ())]:
        devices = len(listed) if listed[0].type == "cpu" else tuple(device.index or 0 for device in listed)
        check("devices", in_fabric.devices, devices, len(listed))
        check("accelerator", in_fabric.accelerator, listed[0].type, "tpu" if listed[0].type == "xla" else None)
        if "accelerator" not in given and in_fabric.accelerator is None:
            accelerator = listed[0].type
    if "precision" in given and not isinstance(given["precision"], Precision):
        raise ConfigError(f"A strategy's precision={given['precision']!r} must be a Precision. Pass a name to Fabric.")
    plugins = as_list(plugins)
    plugins += [given[name] for name in ("precision", "cluster_environment") if given.get(name) not in (None, *plugins)]
    return accelerator, devices, plugins


def _name_of(accelerator: Any) -> Any:
    return accelerator.name if isinstance(accelerator, Accelerator) else accelerator


def with_variables(config: Config, accelerator: Any, strategy: Any, plugin: Precision | None) -> Config:
    """Apply the `LT_*` variables. They replace a name or a number, and must agree with an object of the script's."""
    names = set(asdict(config))
    if isinstance(strategy, SingleDeviceStrategy):  # a Fabric of its own, inside the job that they describe
        names -= {"devices", "num_nodes", "strategy"}
        if strategy.device is not None:
            names.remove("accelerator")
    objects = {
        "accelerator": accelerator.name if isinstance(accelerator, Accelerator) else None,
        "strategy": strategy.name if isinstance(strategy, Strategy) else None,
        "precision": None if plugin is None else config.precision,
    }
    for name, value in objects.items():
        if value is not None and name in names:
            names.remove(name)
            asked = getattr(_overridden(Config(), [name]), name)
            is_tpu = asked == "tpu" and value in TPU_DEVICE_TYPES
            if asked is not None and asked.removesuffix("_spawn") != value and not is_tpu:
                raise ConfigError(
                    f"LT_{name.upper()}={asked} contradicts the script, which gives an object for {value!r}. "
                    "Unset the variable, or give a name in the script, which the variable then replaces."
                )
    return _overridden(config, sorted(names))


def _overridden(config: Config, names: Collection[str]) -> Config:
    """Apply the variables of these settings. They override the script, and the log says so."""
    mirrored = mirrored_variables()
    texts = {name: os.environ.get(variable_of(name)) or None for name in names}
    texts = {name: text for name, text in texts.items() if text not in (None, mirrored.get(variable_of(name)))}
    if not texts:
        return config
    values: dict[str, Any] = {field.name: texts.get(field.name) for field in fields(config)}
    if (values["num_nodes"] or "").strip().isdecimal():
        values["num_nodes"] = int(values["num_nodes"])
    try:
        given = {name: value for name, value in asdict(Config.parse(**values)).items() if value is not None}
    except ConfigError as error:
        source = " ".join(f"{variable_of(name)}={text}" for name, text in texts.items())
        raise ConfigError(f"The environment has {source}: {error}") from None
    for name, value in given.items():
        if getattr(config, name) not in (None, value):
            message = f"{variable_of(name)}={as_text(value)} overrides the script's {name}={getattr(config, name)!r}"
            logger.info(message)
    return replace(config, **given)
