"""SlowMo (Wang, Tantia, Ballas and Rabbat, 2020): rare communication, at the price of a different trajectory."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from fabric._core.config.settings import refuse_arguments, whole_number
from fabric._parallel.grad_sync import AllReduceGradSync, GradSync
from fabric._parallel.mesh import Axis
from fabric._parallel.optimizers.slowmo import SlowMoStep
from fabric._parallel.optimizers.step import OptimizerStep
from fabric.errors import ConfigError
from fabric.strategies.strategy import LIGHTNING_HINTS, Strategy


class SlowMoStrategy(Strategy):
    """Ranks step on their own, and every `period` steps meet to average and take a slow momentum step.

    With `x` the parameters at the start of a period, `y` the ranks' average at its end and `lr` the optimizer's
    learning rate: `u = momentum * u + (x - y) / lr`, then `x = x - slow_lr * lr * u`.

    Args:
        period: Optimizer steps between two averages.
        momentum: The slow momentum. 0, with `slow_lr=1`, is local SGD.
        slow_lr: The slow learning rate.
        nprocs_per_node: How many neighbouring ranks average their gradients at every step. By default the GPUs of
            a machine, and 1 on the CPU.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        start_method: As for `DDPStrategy`.

    Example:
        ```python
        fabric = Fabric(devices=2, strategy=SlowMoStrategy(period=24))
        ```
    """

    name = "slowmo"
    replicas_differ = True

    def __init__(
        self,
        period: int = 12,
        momentum: float = 0.5,
        slow_lr: float = 1.0,
        nprocs_per_node: int | None = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        start_method: str = "popen",
        **unknown: Any,
    ) -> None:
        refuse_arguments("SlowMoStrategy", unknown, LIGHTNING_HINTS)
        super().__init__(process_group_backend, timeout, start_method)
        if not (0 <= momentum < 1 and slow_lr > 0):
            raise ConfigError(f"momentum={momentum!r} must lie in [0, 1), and slow_lr={slow_lr!r} above 0.")
        self.period, self.momentum, self.slow_lr = whole_number("period", period), momentum, slow_lr
        self.nprocs_per_node = None if nprocs_per_node is None else whole_number("nprocs_per_node", nprocs_per_node)

    @override
    def mesh_axes(self) -> Sequence[Axis]:
        size = self.nprocs_per_node or (1 if self.accelerator.name == "cpu" else self.ranks.local_size)
        if self.world_size % size:
            raise ConfigError(
                f"nprocs_per_node={size} does not divide the job's {self.world_size} ranks. Give a divisor."
            )
        return [Axis("group", self.world_size // size, syncs_gradients=False), Axis("member", size)]

    @override
    def grad_sync(self, module: nn.Module) -> GradSync:
        return AllReduceGradSync(module, self.mesh.gradient_comm)

    @override
    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        return SlowMoStep(optimizer, self.comm, self.period, self.momentum, self.slow_lr)
