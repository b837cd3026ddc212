"""What a checkpoint adds for torchmetrics."""

from typing import Any

from torch import nn

from fabric._core.config.optional import is_instance


def metric_states(module: nn.Module) -> dict[str, Any]:
    """The running sums of the torchmetrics in a module. Its state dict lacks them, yet `load_state_dict` takes them."""
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, metric in module.named_modules()
        if is_instance(metric, "torchmetrics", "Metric")
        for name, value in metric.metric_state.items()
    }
