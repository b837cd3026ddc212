"""Quantized weights that have no values yet, because their model was built empty or on the meta device.

Set-up gives such a weight its packed shape at once, so that it can be sharded. Its floating-point values are computed
or read later, one weight at a time, and quantized into place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fabric._quantization.find import quantized_weights
from fabric._quantization.weight import QuantizedWeight, UnshardedWeight

_SOURCE = "_fabric_float_weight"


def keep_source(layer: nn.Module, weight: Tensor) -> None:
    """Remember the deferred weight whose place a quantized one is about to take."""
    vars(layer)[_SOURCE] = weight


def float_sources(module: nn.Module, unwritten: Callable[[torch.Size, torch.dtype], Tensor]) -> dict[Tensor, Any]:
    """For each empty quantized weight, what `keep_source` was given, or a new tensor for an initializer to fill."""
    return {
        weight.parameter: vars(weight.layer).get(_SOURCE, unwritten(weight.shape, torch.float32))
        for _, weight in quantized_weights(module)
        if weight.parameter.is_meta
    }


def allocate_unsharded(module: nn.Module, allocate: Callable[[Tensor], Tensor]) -> None:
    """Give memory to the parts of unsharded weights, which would lose their class if they got it as others do."""
    for _, weight in quantized_weights(module):
        if isinstance(weight, UnshardedWeight) and weight.parameter.is_meta:
            weight.write({key: allocate(part) for key, part in weight.parts().items()})


def by_parameter(module: nn.Module) -> dict[Tensor, QuantizedWeight]:
    """A model's quantized weights, by their parameters of packed values."""
    return {weight.parameter: weight for _, weight in quantized_weights(module)}


def fill(weight: QuantizedWeight, values: Tensor) -> None:
    """Quantize the full values into the weight. If that cannot be done it stays empty, and must be loaded."""
    vars(weight.layer).pop(_SOURCE, None)
    if weight.can_quantize() and not values.isnan().any():
        with torch.no_grad():
            weight.write(weight.quantize(values))
