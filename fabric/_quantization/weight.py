"""What fabric needs to know of a quantized weight, whichever library made it and whether or not it is sharded.

Such a weight is a few plain tensors, its *parts*: packed values, scales and small tables. They are only ever copied,
saved or loaded together. Each part has a key, which is its name in the state dict of the weight's layer.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from fabric._core.tensors.torch_private import parameter_slots

Parts = dict[str, Tensor]


class QuantizedWeight(ABC):
    """The quantized parameter `name` of `layer`."""

    shape: torch.Size
    """The shape of the values that it stands for."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self.layer, self.name = layer, name

    @property
    def parameter(self) -> Any:
        """What the layer has registered under the weight's name."""
        return parameter_slots(self.layer)[self.name]

    @abstractmethod
    def parts(self) -> Parts:
        """The weight's live tensors."""

    @abstractmethod
    def write(self, parts: Parts) -> None:
        """Take over the values of these parts, which may be on any device. The parameter stays the same object."""

    @abstractmethod
    def quantize(self, values: Tensor) -> Parts:
        """The parts that these floating-point values have in this weight's format."""

    def can_quantize(self) -> bool:
        """Whether `quantize` knows the format."""
        return True

    def misfit(self, parts: Parts, saved: dict[str, Any]) -> str | None:
        """Why `saved`, which has the keys of the live `parts`, cannot take their place. None if it can."""
        for key, part in parts.items():
            there = saved[key]
            if there.shape != part.shape or _kind(there.dtype) != _kind(part.dtype):
                return (
                    f"its part {key!r} is {there.dtype} of shape {list(there.shape)} there, but {part.dtype} of shape "
                    f"{list(part.shape)} here"
                )
        return None


class UnshardedWeight(QuantizedWeight):
    """A weight in the form that its library gave it."""

    @abstractmethod
    def large_keys(self) -> list[str]:
        """The parts that are worth sharding, beginning with the packed values."""

    @abstractmethod
    def assemble(self, parts: Parts) -> Tensor:
        """A weight of the library's own class that shares these parts' memory."""

    def scales(self) -> list[Tensor]:
        """The tensors that depend on the weight's values, and that the parameter does not show to torch."""
        return []

    def follow_parameter(self) -> None:
        """Called after the parameter has moved, to bring those tensors to its device."""


def _kind(dtype: torch.dtype) -> Any:
    """Scales may have been saved in another floating-point type. Packed values may not."""
    return "float" if dtype.is_floating_point and dtype.itemsize > 1 else dtype
