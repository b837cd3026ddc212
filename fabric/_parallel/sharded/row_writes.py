"""Refusing a write to some rows of a sharded parameter or of its gradient, such as `weight[6:] = values`.

To index the dimension that is sharded, DTensor gathers the tensor and returns rows of that copy, so a write to them
would be lost. They can still be read. But their values are given a class that raises when an operator writes to them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fabric._core.tensors import shards, torch_private
from fabric._core.tensors.shard_errors import FULL_PARAMETERS
from fabric._parallel import dtensor_handlers
from fabric.errors import UsageError

aten = torch.ops.aten

_INDEXING = (aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)


def serve(model: nn.Module) -> None:
    """Have DTensor use the handler below, if the model has shards."""
    if any(map(shards.is_sharded, model.parameters())):
        dtensor_handlers.add(_index, _INDEXING, model)


def _index(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = dtensor_handlers.call_unhandled(_index, operator, args, kwargs)
    source, parts = args[0], result if isinstance(result, list | tuple) else [result]
    if type(shards.to_local(source)) is not Tensor or all(_is_view_of(part, source) for part in parts):
        return result
    if (name := _name_of(source)) is None:
        return result
    parts = [torch_private.dtensor_like(part, _GatheredRows.of(shards.to_local(part).clone(), name)) for part in parts]
    return parts if isinstance(result, list | tuple) else parts[0]


def _is_view_of(tensor: Tensor, other: Tensor) -> bool:
    own, others = shards.to_local(tensor), shards.to_local(other)
    return type(own) is type(others) is Tensor and own.untyped_storage() is others.untyped_storage()


def _name_of(tensor: Tensor) -> str | None:
    """What errors call the parameter or the gradient whose memory this DTensor has, or None if it is neither."""
    for model in dtensor_handlers.models_of(_index):
        for name, parameter in model.named_parameters():
            if shards.is_sharded(parameter) and _is_view_of(tensor, parameter):
                return repr(name)
            if parameter.grad is not None and shards.is_sharded(parameter.grad) and _is_view_of(tensor, parameter.grad):
                return "This gradient"  # those of a block have one storage
    return None


class _GatheredRows(Tensor):
    """Values that cannot be written to. A view of them has this class too, and any other result is a plain tensor."""

    plain: Tensor
    source: str
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def of(cls, plain: Tensor, source: str) -> Tensor:
        rows = plain.as_subclass(cls)
        rows.plain, rows.source = plain, source
        return rows

    @classmethod
    @override
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in torch_private.written_arguments(operator, args, kwargs or {}):
            if isinstance(tensor, cls):
                raise UsageError(
                    f"{tensor.source} is sharded, so indexing it gives a copy, and a write to that would be lost. Make "
                    f"the change inside {FULL_PARAMETERS}. To change some rows of a gradient, use register_hook. To "
                    "change only the copy, clone it first."
                )
        plain_args, plain_kwargs = torch_private.tree_map_only(cls, lambda rows: rows.plain, (args, kwargs or {}))
        result = operator(*plain_args, **plain_kwargs)
        if not operator.is_view or not isinstance(args[0], cls):
            return result
        return torch_private.tree_map_only(Tensor, lambda view: cls.of(view, args[0].source), result)

    # torch refuses these, or would keep the class, for a subclass that has `__torch_dispatch__`.

    @override
    def tolist(self) -> Any:
        return self.plain.tolist()

    @override
    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.numpy(force=force)

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    @override
    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain.clone()

    @override
    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)
