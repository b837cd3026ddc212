"""The weights of bitsandbytes: parameters of packed values, with scales in attributes that torch knows nothing of.

Such a parameter holds floating-point values until it is first moved to a device, which quantizes it. `pack` does that
at a moment of set-up's choosing, and also gives a parameter on the meta device its packed shape. The keys of the parts
are those that bitsandbytes' layers put in their state dict.
"""

import json
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors import shards
from fabric._quantization.weight import Parts, UnshardedWeight

LAYOUT_KEY = "weight_format"
"""The part of an 8-bit weight that is 0 if its values are in row-major order."""
_NESTED_BLOCK = 256
"""With `compress_statistics`, this many scales share a scale of their own."""


class BitsandbytesWeight(UnshardedWeight):
    """What the two widths have in common."""

    @property
    @abstractmethod
    def is_packed(self) -> bool:
        """False while the parameter holds floating-point values."""

    @abstractmethod
    def empty_parts(self) -> Parts:
        """The parts that it has once packed, on the meta device as far as their values depend on the weight's."""

    @abstractmethod
    def _set_scales(self, parts: Parts) -> None:
        """Give the parameter and its layer copies of these scales, on the parameter's device."""

    def pack(self, device: torch.device, keep_there: bool) -> None:
        """Quantize the parameter's own values on `device`. Unless it is to `keep_there`, it goes back afterwards."""
        if self.is_packed:
            return
        values = self.parameter.data
        parts = self.empty_parts() if values.is_meta else self.quantize(values.to(device))
        self.parameter.data = parts[self.name].to(device if keep_there and not values.is_meta else values.device)
        self._set_scales(parts)

    @override
    def write(self, parts: Parts) -> None:
        weight, packed = self.parameter, parts[self.name]
        if weight.is_meta:
            filled = type(weight)(packed.clone(), requires_grad=False)
            vars(filled).update(vars(weight))
            torch.utils.swap_tensors(weight, filled)
        elif self.is_packed:
            weight.data.copy_(packed)
        else:
            weight.data = packed.to(weight.device, copy=True)
        self._set_scales(parts)


class FourBitWeight(BitsandbytesWeight):
    """A `Params4bit`."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        super().__init__(layer, name)
        weight = self.parameter
        source = weight if weight.quant_state is None else weight.quant_state
        self.shape, self._dtype = source.shape, source.dtype
        self._options = {
            "blocksize": weight.blocksize,
            "compress_statistics": bool(weight.compress_statistics),
            "quant_type": weight.quant_type,
            "quant_storage": weight.quant_storage,
        }
        self._scales_key = f"{name}.absmax"
        self._settings_key = f"{name}.quant_state.bitsandbytes__{weight.quant_type}"

    @property
    @override
    def is_packed(self) -> bool:
        return self.parameter.quant_state is not None

    def _parts_of(self, packed: Tensor, state: Any) -> Parts:
        return {self.name: packed} | {f"{self.name}.{key}": part for key, part in state.as_dict(packed=True).items()}

    @override
    def parts(self) -> Parts:
        if not self.is_packed:
            return self.empty_parts()
        return self._parts_of(self.parameter.data, self.parameter.quant_state)

    @override
    def empty_parts(self) -> Parts:
        from bitsandbytes.functional import quantize_4bit

        block, storage, count = self._options["blocksize"], self._options["quant_storage"], self.shape.numel()
        _, state = quantize_4bit(torch.ones(block, dtype=self._dtype, device="cpu"), **self._options)
        state.shape = self.shape
        state.absmax = state.absmax.new_empty(-(-count // block), device="meta")
        if state.nested:
            state.state2.absmax = state.state2.absmax.new_zeros(-(-len(state.absmax) // _NESTED_BLOCK))
        packed = torch.empty((count + 1) // (2 * storage.itemsize), 1, dtype=storage, device="meta")
        return self._parts_of(packed, state)

    @override
    def large_keys(self) -> list[str]:
        return [self.name, self._scales_key]

    @override
    def quantize(self, values: Tensor) -> Parts:
        from bitsandbytes.functional import quantize_4bit

        return self._parts_of(*quantize_4bit(values.to(self._dtype).contiguous(), **self._options))

    @override
    def misfit(self, parts: Parts, saved: dict[str, Any]) -> str | None:
        settings = json.loads(bytes(shards.read(saved[self._settings_key]).tolist()))
        if tuple(settings["shape"]) != self.shape:
            return f"it has shape {settings['shape']} there, but {list(self.shape)} here"
        if saved[self.name].dtype != self._options["quant_storage"]:
            return f"its quant_storage is {saved[self.name].dtype} there, but {self._options['quant_storage']} here"
        # The settings are text, whose length depends on the digits of a number in it.
        return super().misfit({key: part for key, part in parts.items() if key != self._settings_key}, saved)

    def _quant_state(self, parts: Parts, device: torch.device) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState.from_dict({key: part for key, part in parts.items() if key != self.name}, device)

    @override
    def assemble(self, parts: Parts) -> Tensor:
        from bitsandbytes.nn import Params4bit

        packed = parts[self.name]
        return Params4bit(packed, False, self._quant_state(parts, packed.device), bnb_quantized=True, **self._options)

    @override
    def _set_scales(self, parts: Parts) -> None:
        weight = self.parameter
        copies = {key: part.clone() for key, part in parts.items() if key != self.name}
        if weight.is_meta:  # the tables are real, and stay so
            state = self._quant_state(copies | {self._scales_key: torch.empty(0)}, torch.device("cpu"))
            state.absmax = copies[self._scales_key]
        else:
            state = self._quant_state(copies, weight.device)
        weight.quant_state, weight.bnb_quantized = state, True
        vars(self.layer)["quant_state"] = state

    @override
    def scales(self) -> list[Tensor]:
        state = self.parameter.quant_state
        if state is None or self.parameter.is_meta:
            return []
        return [state.absmax, state.state2.absmax, state.offset] if state.nested else [state.absmax]


class EightBitWeight(BitsandbytesWeight):
    """An `Int8Params` without `has_fp16_weights`. At the first forward, its layer's `state` takes over its scales."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        super().__init__(layer, name)
        self.shape = self.parameter.shape

    @property
    @override
    def is_packed(self) -> bool:
        return self.parameter.dtype == torch.int8

    def _parts_of(self, packed: Tensor, scales: Tensor) -> Parts:
        row_major = torch.tensor(0, dtype=torch.uint8, device="cpu")
        return {self.name: packed, "SCB": scales, LAYOUT_KEY: row_major}

    def _row_scales(self) -> Tensor:
        layer: Any = self.layer
        return layer.state.SCB if self.parameter.SCB is None else self.parameter.SCB

    @override
    def parts(self) -> Parts:
        return self._parts_of(self.parameter.data, self._row_scales()) if self.is_packed else self.empty_parts()

    @override
    def empty_parts(self) -> Parts:
        packed = torch.empty(self.shape, dtype=torch.int8, device="meta")
        return self._parts_of(packed, packed.new_empty(self.shape[0], dtype=torch.float32))

    @override
    def large_keys(self) -> list[str]:
        return [self.name, "SCB"]

    @override
    def quantize(self, values: Tensor) -> Parts:
        from bitsandbytes.functional import int8_vectorwise_quant

        packed, scales, _ = int8_vectorwise_quant(values.to(torch.float16).contiguous())
        return self._parts_of(packed, scales)

    @override
    def misfit(self, parts: Parts, saved: dict[str, Any]) -> str | None:
        if shards.read(saved[LAYOUT_KEY]).item() != 0:
            return "its values are in a layout for one kind of GPU, which bitsandbytes no longer reads"
        return super().misfit(parts, saved)

    @override
    def assemble(self, parts: Parts) -> Tensor:
        from bitsandbytes.nn import Int8Params

        return Int8Params(parts[self.name], requires_grad=False, CB=parts[self.name], SCB=parts["SCB"])

    @override
    def _set_scales(self, parts: Parts) -> None:
        weight = self.parameter
        weight.CB, weight.SCB = weight.data, parts["SCB"].to(weight.device, copy=True)
        if hasattr(self.layer, "state"):  # an embedding has none
            self.layer.state.reset_grads()  # type: ignore[operator,union-attr]

    @override
    def scales(self) -> list[Tensor]:
        return [self._row_scales()] if self.is_packed and not self.parameter.is_meta else []

    @override
    def follow_parameter(self) -> None:
        if self.is_packed:
            self._set_scales(self.parts())
