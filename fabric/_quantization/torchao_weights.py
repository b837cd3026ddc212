"""A weight of torchao's: a tensor subclass that wraps its parts."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors.torch_private import unwrap_subclass, wrap_subclass
from fabric._quantization.weight import Parts, UnshardedWeight

_TABLE_SIZE = 256
"""A part of up to this many elements is not worth sharding."""


class TorchAOWeight(UnshardedWeight):
    """Its keys are `weight.qdata`, `weight.scale` and so on, though an unsharded one is saved as a single entry."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        super().__init__(layer, name)
        weight = self.parameter
        self.shape, self._dtype = weight.shape, weight.dtype
        self.kind: Any = type(weight)
        _, self._context = unwrap_subclass(weight)

    def parts_of(self, weight: Tensor) -> Parts:
        """The parts of any weight of this kind, under this one's keys."""
        inner, _ = unwrap_subclass(weight)
        return {f"{self.name}.{name}": tensor for name, tensor in inner.items()}

    @override
    def parts(self) -> Parts:
        return self.parts_of(self.parameter)

    @override
    def large_keys(self) -> list[str]:
        parts = self.parts()
        packed, *others = sorted(parts, key=lambda key: -parts[key].nbytes)
        return [packed, *(key for key in others if parts[key].numel() > _TABLE_SIZE)]

    @override
    def assemble(self, parts: Parts) -> Tensor:
        inner = {key.removeprefix(f"{self.name}."): part for key, part in parts.items()}
        return wrap_subclass(self.kind, inner, self._context, self.shape)

    @override
    def write(self, parts: Parts) -> None:
        if self.parameter.is_meta:
            filled = self.assemble({key: part.clone() for key, part in parts.items()})
            torch.utils.swap_tensors(self.parameter, nn.Parameter(filled, requires_grad=False))
            return
        for key, part in self.parts().items():
            part.copy_(parts[key])

    @override
    def can_quantize(self) -> bool:
        return self._is("NF4Tensor") or self._is("Int8Tensor")

    @override
    def quantize(self, values: Tensor) -> Parts:
        values = values.to(self._dtype).contiguous()
        if self._is("NF4Tensor"):
            blocks = self._context["block_size"], self._context["scaler_block_size"]
            return self.parts_of(self.kind.from_tensor(values, *blocks))
        from torchao.quantization import PerGroup, PerRow, PerTensor

        block = list(self._context["block_size"])
        if block == list(self.shape):
            granularity = PerTensor()
        elif block[-1] == self.shape[-1]:
            granularity = PerRow()
        else:
            granularity = PerGroup(block[-1])
        reduce_range = self._context.get("reduce_range")
        return self.parts_of(self.kind.from_hp(values, granularity, reduce_range=reduce_range))

    def _is(self, class_name: str) -> bool:
        return self.kind is getattr(sys.modules.get("torchao.quantization"), class_name, None)
