"""A quantized weight under FSDP, which shards plain tensors only.

The packed values become a frozen parameter under the weight's own name, and the scales another beside it. Both have an
integer dtype of their width, so that neither `param_dtype` nor `Module.to` casts them. FSDP shards and gathers them
like any other, wherever the blocks of scales happen to end. While they are gathered, `layer.weight` is the library's
own tensor, built on their memory. At other times it is the DTensor of packed values.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors import quantized, shards
from fabric._core.tensors.torch_private import dtensor_like, parameter_slots
from fabric._quantization.weight import Parts, QuantizedWeight, UnshardedWeight

_HAS_PROPERTY = "_fabric_has_property"
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sharded_weights(layer: nn.Module) -> dict[str, "ShardedWeight"]:
    """The layer's own, by name."""
    return vars(layer).get(quantized.SHARDED_WEIGHTS, {})


class ShardedWeight(QuantizedWeight):
    """The constructor puts plain parameters in the place of `original`'s. The layer must then go to `fully_shard`."""

    def __init__(self, original: UnshardedWeight, device: torch.device) -> None:
        layer, name = original.layer, original.name
        super().__init__(layer, name)
        self.original, self.shape, self._device = original, original.shape, device
        parts = original.parts()
        packed_key, *scale_keys = original.large_keys()
        self._names = {packed_key: name} | {key: f"{name}_{key.rpartition('.')[2]}" for key in scale_keys}
        """The name of each large part's parameter."""
        self._dtypes = {key: parts[key].dtype for key in self._names}
        self._small: Parts = {}
        """The other parts, of which every rank has a copy."""
        self._keep_small(parts)
        self._assembled: tuple[Tensor, Tensor] | None = None
        """The gathered parameter of packed values, and the library's tensor that was built on it."""

        for key, parameter_name in self._names.items():
            integers = parts[key].detach().contiguous().view(_INTEGER_OF_SIZE[parts[key].element_size()])
            parameter_slots(layer)[parameter_name] = nn.Parameter(integers, requires_grad=False)
        if "quant_state" in vars(layer):  # bitsandbytes' second reference to the scales
            vars(layer)["quant_state"] = None
        if not sharded_weights(layer):
            layer.register_state_dict_post_hook(_use_keys_of_parts)
        vars(layer).setdefault(quantized.SHARDED_WEIGHTS, {})[name] = self
        layer.__class__ = _with_property(type(layer), name)  # type: ignore[arg-type]

    def _keep_small(self, parts: Parts) -> None:
        for key, part in parts.items():
            if key not in self._names:
                self._small[key] = part if part.is_meta else part.to("cpu", copy=True)

    def parameters(self) -> dict[str, Tensor]:
        """The parameters that hold the large parts, by their names in the layer."""
        return {name: parameter_slots(self.layer)[name] for name in self._names.values()}

    def _large_parts(self) -> Parts:
        slots = parameter_slots(self.layer)
        return {key: _view(slots[name], self._dtypes[key]) for key, name in self._names.items()}

    @override
    def parts(self) -> Parts:
        return self._large_parts() | self._small

    def value(self) -> Tensor:
        """What `layer.weight` is."""
        packed = self.parameter
        if shards.is_sharded(packed):
            return packed
        if self._assembled is None or self._assembled[0] is not packed:  # FSDP gathers into the same tensors each time
            self._assembled = packed, torch.compiler.disable(self._assemble)()
        return self._assembled[1]

    def _assemble(self) -> Tensor:
        with torch.inference_mode(False):
            small = {key: part.to(self.parameter.device) for key, part in self._small.items()}
            return self.original.assemble(self._large_parts() | small)

    @override
    def write(self, parts: Parts) -> None:
        """A large part may be the full tensor, something that is read when indexed, or a DTensor like the live one."""
        for key, live in self._large_parts().items():
            part = parts[key]
            own = shards.to_local(part) if shards.is_sharded(part) else part[shards.slices(shards.shard_bounds(live))]
            shards.to_local(live).copy_(own)
        self._keep_small({key: shards.read(parts[key]) for key in self._small})
        self.forget_gathered()

    def forget_gathered(self) -> None:
        """Drop what was built on the gathered parameters, whose memory FSDP frees."""
        self._assembled = None
        if quantized.is_bitsandbytes(self.layer, "Linear8bitLt"):
            self.layer.state.reset_grads()  # type: ignore[operator,union-attr]

    def rejoin(self) -> None:
        """The reverse of the constructor, for a copy of the layer that has full tensors in place of the shards."""
        weight, slots = self._assemble(), parameter_slots(self.layer)
        for name in self._names.values():
            if name != self.name:
                del slots[name]
        slots[self.name] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)

    @override
    def can_quantize(self) -> bool:
        return self.original.can_quantize()

    @override
    def quantize(self, values: Tensor) -> Parts:
        return self.original.quantize(values.to(self._device))

    @override
    def misfit(self, parts: Parts, saved: dict[str, Any]) -> str | None:
        return self.original.misfit(parts, saved)


def _view(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    local = shards.to_local(parameter).detach().view(dtype)
    return dtensor_like(parameter, local) if shards.is_sharded(parameter) else local


@functools.cache
def _with_property(kind: type, name: str) -> type:
    """A subclass in which the attribute `name` is a property, as `torch.nn.utils.parametrize` makes one."""
    getter = property(lambda layer: sharded_weights(layer)[name].value())
    return type(kind.__name__, (kind,), {name: getter, _HAS_PROPERTY: True, "__module__": kind.__module__})


def class_without_properties(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that a layer had before its weights were sharded."""
    return next(base for base in kind.__mro__ if _HAS_PROPERTY not in vars(base))


def set_state_and_rejoin(layer: nn.Module, state: dict[str, Any]) -> None:
    """Finishes unpickling a layer whose shards were gathered as it was pickled."""
    layer.__setstate__(state)
    for weight in vars(layer).pop(quantized.SHARDED_WEIGHTS).values():
        weight.rejoin()


def _use_keys_of_parts(layer: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Give the state dict the keys and dtypes that the parts have under any other strategy."""
    for weight in sharded_weights(layer).values():
        for name in weight.parameters():
            del state_dict[prefix + name]
        state_dict.update({prefix + key: part for key, part in weight.parts().items()})
