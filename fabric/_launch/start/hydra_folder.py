"""The output folder of a Hydra application that has several ranks, or restarts.

Under `launch()`, rank 0 has its folder before the others start, and gives it to them as overrides. Under `fabric run`
each start of each rank chooses for itself, as under torchrun. Checkpoints go to rank 0's path, which a restart must
find again. So with restarts, a folder that is named after the clock is refused.
"""

import re
import sys
from typing import Any

from fabric._launch.detect.job_identity import START_TIME
from fabric.errors import ConfigError


def overrides_for(rank: int) -> list[str]:
    """The arguments that `launch()` adds for another rank. There are none outside a Hydra application."""
    hydra = _settings()
    if hydra is None:
        return []
    _refuse_multirun(hydra)
    folder = hydra.runtime.output_dir.replace('"', '\\"')
    return [f'hydra.run.dir="{folder}"', f"hydra.job.name={hydra.job.name}_rank{rank}", "hydra.output_subdir=null"]


def check_shared(world_size: int, may_restart: bool) -> None:
    """In a rank of `fabric run`: raise if a restart would have another folder, or the ranks cannot stay in step."""
    hydra = _settings()
    if hydra is None:
        return
    from omegaconf import OmegaConf

    if world_size > 1:
        _refuse_multirun(hydra)
    key = "hydra.run.dir" if hydra.mode.name == "RUN" else "hydra.sweep.dir"
    if may_restart and _uses_clock(OmegaConf.to_container(hydra._get_root(), resolve=False), key):
        raise ConfigError(
            f"{key} uses ${{now:...}}, so a restart would get a new folder, and miss the job's checkpoints. "
            f"Use the time at which the job started: add '{key}=outputs/${{oc.env:{START_TIME}}}' "
            "to the script's arguments, or set that in its config."
        )


def _settings() -> Any:
    """The `hydra` part of the config of the application that is running, if any."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def _refuse_multirun(hydra: Any) -> None:
    """Hydra goes on to the next job after an error, where that rank's collectives would meet the others' old ones."""
    if hydra.mode.name != "RUN":
        raise ConfigError(
            "Several ranks cannot run a Hydra multirun together. Start one process, with `python` or with `fabric run` "
            "and no --devices, and give each job its own ranks: Fabric(devices=N, strategy='ddp_spawn').launch(train)."
        )


def _uses_clock(config: Any, key: str) -> bool:
    """Whether a value of an unresolved config, or one that it refers to, calls the resolver `now`."""
    value = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    # What follows the variable's name is its default, for a run without `fabric run`.
    text = re.sub(rf"\$\{{oc\.env:{START_TIME},([^{{}}]|\{{[^{{}}]*\}})*\}}", "", str(value))
    return "${now:" in text or any(_uses_clock(config, other) for other in re.findall(r"\$\{([\w.]+)\}", text))
