"""Split linear layers and embeddings that compute on plain local tensors.

Their parameters are DTensors, laid out as torch's styles lay them out. But those styles send every operation through
DTensor's dispatch, which costs the host several times what the operation does. Compiled code pays nothing for that, and
cannot trace fabric's collectives, so there a layer computes on DTensors.
"""

from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from typing_extensions import override

from fabric._core.tensors import torch_private
from fabric._parallel.sharded.refusals import refuse_second_order
from fabric._parallel.tensor.group import TensorGroup

_WHOLE: Placement = Replicate()
_PART: Placement = Shard(-1)


def can_split(layer: nn.Module, style: Any, size: int) -> bool:
    """Whether this is an ordinary layer with an ordinary style. The others are left to torch's styles."""
    if type(style) not in (ColwiseParallel, RowwiseParallel) or not style.use_local_output or "forward" in vars(layer):
        return False
    (given,), (returned,) = style.input_layouts, style.output_layouts
    if type(layer) is nn.Embedding:
        is_plain = layer.max_norm is None and not (layer.sparse or layer.scale_grad_by_freq)
        has_rows_for_all = layer.num_embeddings >= size * size
        return isinstance(style, RowwiseParallel) and given == returned == _WHOLE and is_plain and has_rows_for_all
    if isinstance(style, ColwiseParallel):
        return type(layer) is nn.Linear and given == _WHOLE and returned in (_WHOLE, _PART)
    return type(layer) is nn.Linear and given in (_WHOLE, _PART) and returned == _WHOLE


def split(layer: nn.Module, style: ColwiseParallel | RowwiseParallel, mesh: DeviceMesh, group: TensorGroup) -> None:
    """Shard the layer's parameters, and replace its forward."""
    placements: dict[str, Placement]
    if isinstance(layer, nn.Embedding):
        compute, computes_on, placements = _embedding, _WHOLE, {"weight": Shard(0)}
    elif isinstance(style, ColwiseParallel):
        compute, computes_on, placements = _colwise, _WHOLE, {"weight": Shard(0), "bias": Shard(0)}
    else:
        compute, computes_on, placements = _rowwise, _PART, {"weight": Shard(1), "bias": _WHOLE}
    for name, whole in list(layer.named_parameters()):
        shard = distribute_tensor(whole, mesh, [placements[name]], src_data_rank=None)  # which sends nothing
        layer.register_parameter(name, nn.Parameter(shard, whole.requires_grad))

    (given,), (returned,) = style.input_layouts, style.output_layouts
    layout = _Layout(group, takes_part=given == _PART, returns_part=returned == _PART)

    def forward(self: Any, input: Tensor) -> Tensor:
        if not isinstance(self.weight, DTensor):  # inside `full_parameters`
            return type(self).forward(self, input)
        if not torch.compiler.is_compiling() and not isinstance(input, DTensor):
            return compute(self, input, layout)
        if not isinstance(input, DTensor):
            input = DTensor.from_local(input, mesh, [given], run_check=False)
        output = type(self).forward(self, input.redistribute(placements=[computes_on]))
        return output.redistribute(placements=[returned]).to_local()

    layer.forward = MethodType(forward, layer)


@dataclass(frozen=True)
class _Layout:
    """Whether the model's own code gives a layer, and gets from it, this rank's part of the features or all of them."""

    group: TensorGroup
    takes_part: bool
    returns_part: bool


def _colwise(layer: Any, input: Tensor, layout: _Layout) -> Tensor:
    output = F.linear(layout.group.sum_gradient(input), *_local(layer.weight, layer.bias))
    if layout.returns_part:
        return output
    layout.group.forget_input()
    return layout.group.gather(output, layer.out_features)


def _rowwise(layer: Any, input: Tensor, layout: _Layout) -> Tensor:
    layout.group.forget_input()
    weight, *biases = _local(layer.weight, layer.bias)
    output = layout.group.sum(F.linear(input if layout.takes_part else layout.group.scatter(input), weight))
    return output.add_(*biases) if biases else output


def _embedding(layer: Any, input: Tensor, layout: _Layout) -> Tensor:
    """Each rank looks up the ids that it has, and gives zeros for the rest."""
    start, stop = layout.group.bounds(layer.num_embeddings)
    is_elsewhere = (input >= 0) & (input < layer.num_embeddings) & ((input < start) | (input >= stop))
    rows = (input - start).masked_fill_(is_elsewhere, 0)  # an id that no rank has stays out of range, and raises
    has_padding = layer.padding_idx is not None and start <= layer.padding_idx < stop
    (weight,) = _local(layer.weight)
    found = F.embedding(rows, weight, layer.padding_idx - start if has_padding else None)
    return layout.group.sum(found.masked_fill_(is_elsewhere.unsqueeze(-1), 0))


def _local(weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    """This rank's shard of the weight, and of the bias if there is one."""
    parameters = (weight,) if bias is None else (weight, bias)
    if not torch.is_grad_enabled() or not any(parameter.requires_grad for parameter in parameters):
        return tuple(map(torch_private.dtensor_shard, parameters))
    return _ToLocal.apply(*parameters)


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local` for several parameters at once, whose gradients are laid out as they are."""

    @staticmethod
    @override
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return tuple(torch_private.dtensor_shard(parameter).detach() for parameter in parameters)

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        return tuple(
            None if gradient is None else torch_private.dtensor_like(parameter, gradient.contiguous())
            for parameter, gradient in zip(ctx.parameters, gradients, strict=True)
        )
