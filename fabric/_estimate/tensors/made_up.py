"""What a program sees when it looks at a tensor without values.

A float is 0.5. A comparison gives what it would for that, so a loss is finite and no gradient overflows. Indices take
turns, so that each expert of a layer gets the same number of tokens.
"""

from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors.operator_arguments import tensors_in, with_device
from fabric._estimate import torch_private
from fabric._estimate.tensors.arguments import by_name, map_tensors
from fabric._estimate.tensors.storages import HOST, on_host, stand_in_of

aten = torch.ops.aten
_CHOOSE_INDICES = {aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min, aten.kthvalue, aten.multinomial}
_WORK_ON_ONE_ELEMENT = {aten.any, aten.all, aten.sum, aten.count_nonzero, torch_private.to_copy, aten.clone}


def filled(tensor: Tensor) -> Tensor:
    """A tensor's values on the host, or if it has none, its stand-in in the same shape."""
    if (stand_in := stand_in_of(tensor)) is None:
        return on_host(tensor)
    return torch.full((), stand_in, dtype=tensor.dtype, device=HOST).expand(tensor.shape)


def chooses_indices(operator: Any, like: Tensor) -> bool:
    """Whether this result holds positions in the operator's first argument."""
    return operator.overloadpacket in _CHOOSE_INDICES and like.dtype == torch.int64


def indices_in_turn(operator: Any, args: Any, kwargs: dict[str, Any], like: Tensor) -> Tensor:
    source, dim = args[0], by_name(operator, args, kwargs).get("dim")
    choices = source.shape[-1 if dim is None else dim] if source.dim() else 1
    return torch.arange(like.numel(), device=HOST).remainder_(max(choices, 1)).view(like.shape)


def whole_number(operator: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """The one value of a boolean or integer result."""
    is_simple = torch.Tag.pointwise in operator.tags or operator.overloadpacket in _WORK_ON_ONE_ELEMENT
    if not is_simple or not all(tensor.numel() for tensor in tensors_in((args, kwargs))):
        return 1
    args, kwargs = map_tensors(_first_element, (args, with_device(kwargs, HOST)))
    return operator(*args, **kwargs).item()


def _first_element(tensor: Tensor) -> Tensor:
    return filled(tensor)[(slice(1),) * tensor.dim()].clone()
