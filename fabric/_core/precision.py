"""A precision: which dtype parameters have, and which one `forward` computes in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fabric._core.config import PRECISIONS, choose
from fabric._core.tree import map_tensors

_DTYPES = {"32": torch.float32, "64": torch.float64, "16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Precision:
    """One of the six precisions, for `Fabric(plugins=...)`.

    Example:
        `Fabric(plugins=Precision("bf16-mixed"))` is `Fabric(precision="bf16-mixed")`.
    """

    precision: str = "32-true"

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", choose("precision", self.precision, PRECISIONS))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `forward` computes in."""
        return _DTYPES[self.precision.split("-")[0]]

    @property
    def casts(self) -> bool:
        """Whether anything is converted. `32-true` leaves the model and its inputs as they are."""
        return self.precision != "32-true"

    @property
    def mixed(self) -> bool:
        """Whether parameters keep their dtype while `forward` runs under autocast."""
        return self.precision.endswith("mixed")

    @property
    def scales_loss(self) -> bool:
        """Whether gradients would underflow without a loss scale."""
        return self.dtype == torch.float16

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Give the module's floating-point tensors the dtype of a true precision."""
        if self.casts and not self.mixed:
            module._apply(lambda tensor: tensor.to(self.dtype) if tensor.is_floating_point() else tensor)
        return module

    def convert_input(self, data: Any) -> Any:
        """Cast floating-point tensors to the dtype that `forward` computes in."""
        return _cast(data, self.dtype) if self.casts else data

    def convert_output(self, data: Any, only: torch.dtype | None = None) -> Any:
        """Cast floating-point tensors, or `only` those of one dtype, to torch's default dtype."""
        return _cast(data, torch.get_default_dtype(), only) if self.casts else data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """New tensors get the dtype of a true precision."""
        return _default_dtype(self.dtype) if self.casts and not self.mixed else nullcontext()

    def forward_context(self, device_type: str) -> AbstractContextManager[Any]:
        """Operations run in this precision."""
        return torch.autocast(device_type, self.dtype) if self.mixed else self.tensor_init_context()


def _cast(data: Any, dtype: torch.dtype, only: torch.dtype | None = None) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        # A method that hands out a parameter must hand out the live one.
        chosen = tensor.is_floating_point() if only is None else tensor.dtype == only
        return tensor.to(dtype) if chosen and not isinstance(tensor, nn.Parameter) else tensor

    return map_tensors(cast, data)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
