"""ZeRO stage 1: DDP, with the optimizer's state divided among the ranks."""

from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from fabric._core.process.log import logger
from fabric._parallel.optimizers.known_classes import is_per_parameter
from fabric._parallel.optimizers.step import OptimizerStep
from fabric._parallel.optimizers.zero import ZeROStep, has_state_by_parameter
from fabric.errors import ConfigError
from fabric.strategies.ddp import DDPStrategy


class ZeROStrategy(DDPStrategy):
    """DDP with the optimizer state divided among the ranks.

    Args:
        per_parameter: Say that your optimizers step each parameter by itself, with no norm or stack of several, so
            that their state may be sharded. Without it, only torch's optimizers and well-known ones are sharded.
        **options: Those of `DDPStrategy`.

    Example:
        ```python
        fabric = Fabric(devices=2, strategy=ZeROStrategy())  # or strategy="zero"
        ```
    """

    name = "ddp_sharded"

    def __init__(self, *, per_parameter: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(per_parameter, bool):
            raise ConfigError(f"per_parameter={per_parameter!r} is not valid. Give True or False.")
        self.per_parameter = per_parameter

    @override
    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        name = type(optimizer).__name__
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS has one state for all parameters together, which cannot be sharded. Use 'ddp'.")
        if is_per_parameter(type(optimizer)):
            return ZeROStep(optimizer, self.comm)
        if self.per_parameter:
            if not has_state_by_parameter(optimizer):
                raise ConfigError(
                    f"The state dict of {name} has a layout of its own, so the ranks' shards of it could not be saved "
                    "as one. Leave out per_parameter=True, and every rank keeps all of its state."
                )
            return ZeROStep(optimizer, self.comm)
        if self.is_global_zero and self.world_size > 1:
            logger.info(
                "every rank keeps all the state of %s, which ZeRO does not know. If it steps each parameter by "
                "itself, ZeROStrategy(per_parameter=True) shards it.",
                name,
            )
        return OptimizerStep(optimizer)
