"""The shapes of an operator's results, from its meta kernel. A model's layers are alike, so the answers are kept."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors.operator_arguments import tensors_in, with_device
from fabric._estimate import torch_private
from fabric._estimate.tensors.arguments import map_tensors

_META = torch.device("meta")


@dataclass(frozen=True)
class Shapes:
    """One call on the meta device."""

    inputs: list[Tensor]
    """The arguments after the call, which may have resized some."""
    result: Any
    is_view: bool
    """Whether a result is a new view of an argument, which some schemas do not say."""

    def position_of(self, result: Tensor) -> int | None:
        """Which of the inputs a result is, as for an in-place operator."""
        return next((position for position, tensor in enumerate(self.inputs) if tensor is result), None)


_known: dict[Any, Shapes] = {}


def shapes_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> Shapes:
    """Raises if the arguments are wrong, if the shapes depend on values, or if there is no meta kernel."""
    key = (operator, torch.get_default_dtype(), _key(args), _key(tuple(kwargs.items())))
    if key not in _known:
        args, kwargs = map_tensors(_on_meta, (args, with_device(kwargs, _META)))
        if "generator" in kwargs:
            kwargs["generator"] = None
        kernel = _grouped_mm if operator.overloadpacket is torch_private.grouped_mm else operator
        inputs, result = tensors_in((args, kwargs)), kernel(*args, **kwargs)
        storages = [tensor.untyped_storage() for tensor in inputs]
        is_view = not torch_private.is_mutable(operator) and any(
            new.untyped_storage() in storages for new in tensors_in(result)
        )
        _known[key] = Shapes(inputs, result, is_view)
    return _known[key]


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The experts' product. Its meta kernel takes only bf16, unlike the real ones."""
    groups = [] if left.dim() != right.dim() else [len(left if offs is None else offs)]
    return left.new_empty([*groups, left.shape[-2], right.shape[-1]], dtype=out_dtype)
