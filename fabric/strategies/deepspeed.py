"""Which strategy takes the place of each of DeepSpeed's stages."""

from typing import Any

from fabric.errors import ConfigError
from fabric.strategies._zero import ZeROStrategy
from fabric.strategies.ddp import DDPStrategy
from fabric.strategies.fsdp import FSDPStrategy
from fabric.strategies.strategy import Strategy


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
