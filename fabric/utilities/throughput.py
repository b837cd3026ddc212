"""How fast a loop runs, and how much of the device it uses."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.config.settings import whole_number
from fabric._core.process.log import logger
from fabric.accelerators import accelerator_named
from fabric.errors import ConfigError
from fabric.strategies import Strategy
from fabric.utilities._peak_flops import peak_flops

# The name of each running total, and that of its rate.
_RATE_NAMES = {"batches": "batches", "samples": "samples", "lengths": "items", "flops": "flops"}


class Throughput:
    """Turns running totals into rates. It never communicates, and assumes that all ranks are equally fast.

    Args:
        available_flops: One device's peak FLOP/s, for `device/mfu`.
        world_size: The number of ranks, for the rates of the whole job.
        window_size: How many of the latest updates a rate covers.
        separator: Stands between `device` and the rest of a name.

    Example:
        ```python
        throughput = Throughput(world_size=8)
        throughput.update(time=elapsed, batches=step, samples=step * batch_size)
        print(throughput.compute())
        ```
    """

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        self.available_flops, self.separator = available_flops, separator
        self._world_size = whole_number("world_size", world_size)
        self._window: deque[dict[str, float]] = deque(maxlen=whole_number("window_size", window_size, least=2))

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._layout()[0]

    def _layout(self) -> tuple[int, int, int]:
        """The number of ranks, how many of them have different batches, and how many devices each drives."""
        return self._world_size, self._world_size, 1

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: float | None = None
    ) -> None:
        """Record this rank's progress. On a GPU, read the clock after `torch.accelerator.synchronize()`.

        Args:
            time: Seconds so far.
            batches: Batches so far.
            samples: Samples so far.
            lengths: Items so far, such as tokens.
            flops: The operations since the last update, as `measure_flops` counts them.

        Example:
            `monitor.update(time=time.perf_counter() - start, batches=step, samples=step * batch_size)`
        """
        last = self._window[-1] if self._window else {}
        given = {"time": time, "batches": batches, "samples": samples, "lengths": lengths}
        now = {name: value for name, value in given.items() if value is not None}
        for name in now.keys() & last.keys():
            if now[name] < last[name]:
                raise ConfigError(f"{name} fell from {last[name]} to {now[name]}. Give totals, or call reset() first.")
        if flops is not None:
            now["flops"] = last.get("flops", 0) + flops
        self._window.append(now)

    def compute(self) -> dict[str, float]:
        """The latest totals and, from the second update on, rates for this device and for the whole job.

        Example:
            `monitor.compute().get("samples_per_sec")`
        """
        if not self._window:
            return {}
        first, last = self._window[0], self._window[-1]
        metrics = {name: value for name, value in last.items() if name != "flops"}
        seconds = last["time"] - first["time"]
        if seconds == 0:
            return metrics
        ranks, data_ranks, devices_per_rank = self._layout()
        prefix = f"device{self.separator}"
        for total, name in _RATE_NAMES.items():
            if any(total not in update for update in self._window):
                continue
            rate = (last[total] - first[total]) / seconds
            metrics[f"{prefix}{name}_per_sec"] = rate
            # Ranks that work on the same batch each do their own arithmetic, but its samples count once.
            metrics[f"{name}_per_sec"] = rate * (ranks if total == "flops" else data_ranks)
            if total == "flops" and self.available_flops:
                metrics[f"{prefix}mfu"] = rate / self.available_flops / devices_per_rank
        return metrics

    def reset(self) -> None:
        """Forget the updates so far.

        Example:
            `monitor.reset()` after validation, so that its time does not lower the rates of training.
        """
        self._window.clear()


class ThroughputMonitor(Throughput):
    """A `Throughput` that knows a Fabric's ranks and device, and writes to its loggers.

    Args:
        fabric: A launched `Fabric`.
        available_flops: One device's peak FLOP/s, for `device/mfu`. By default looked up for known GPUs and TPUs.
        window_size: How many of the latest updates a rate covers.
        separator: Stands between `device` and the rest of a name.

    Example:
        ```python
        monitor = ThroughputMonitor(fabric)
        monitor.update(time=elapsed, batches=step, samples=step * batch_size, flops=flops_per_step)
        monitor.compute_and_log(step)
        ```
    """

    def __init__(
        self, fabric: Any, *, available_flops: float | None = None, window_size: int = 100, separator: str = "/"
    ) -> None:
        super().__init__(available_flops or _peak(fabric.strategy), window_size=window_size, separator=separator)
        self._fabric = fabric
        self.step = -1

    @override
    def _layout(self) -> tuple[int, int, int]:
        strategy = self._fabric.strategy
        devices_per_rank = max(1, len(strategy.parallel_devices) // strategy.ranks.local_size)  # several under xla_fsdp
        return strategy.world_size, strategy.data_world_size, devices_per_rank

    def compute_and_log(self, step: int | None = None) -> dict[str, float]:
        """Compute, and give the result to the loggers. Without a step, the calls are counted.

        Example:
            `monitor.compute_and_log(step)`
        """
        self.step = self.step + 1 if step is None else step
        metrics = self.compute()
        self._fabric.log_dict(metrics, step=self.step)
        return metrics


def _peak(strategy: Strategy) -> float | None:
    if strategy.root_device.type == "cpu":
        return None
    model, dtype = strategy.accelerator.model(strategy.root_device), strategy.precision.dtype
    peak = peak_flops(model, dtype)
    if peak is None and strategy.is_global_zero:
        logger.info("the peak FLOP/s of %r in %s is not known. Pass available_flops to get device/mfu.", model, dtype)
    return peak


def measure_flops(
    model: nn.Module, forward_fn: Callable[[], Any], loss_fn: Callable[[Any], Tensor] | None = None
) -> int:
    """Count the operations of `forward_fn()`, and with `loss_fn` those of its backward too.

    Build the model and its input on the meta device, so that nothing is computed. Gradients are left as they were.

    Example:
        `flops_per_step = measure_flops(model, lambda: model(x), loss_fn=torch.sum)`
    """
    from torch.utils.flop_counter import FlopCounterMode

    earlier_grads = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        with FlopCounterMode(display=False) as counter:
            output = forward_fn()
            if loss_fn is not None:
                loss_fn(output).backward()
    finally:
        for parameter, grad in earlier_grads.items():
            parameter.grad = grad
    return counter.get_total_flops()


def get_available_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak FLOP/s in `dtype`, or None if that is not known."""
    return peak_flops(accelerator_named(device.type).model(device), dtype)
