"""The torch mode of a dry run, which decides for each operator whether to compute it.

An operator is computed if its inputs have values and its results are small. So token ids, masks, counts and learning
rates are real, and a program can branch on them. Weights are too large, and what comes from a tensor without values
has none.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fabric._core.tensors.operator_arguments import tensors_in, with_device
from fabric._core.tensors.torch_private import TorchDispatchMode, written_arguments
from fabric._estimate import torch_private
from fabric._estimate.result import Part
from fabric._estimate.tensors import collectives, made_up
from fabric._estimate.tensors.arguments import is_plain, map_tensors
from fabric._estimate.tensors.shapes import Shapes, shapes_of
from fabric._estimate.tensors.storages import (
    GPU,
    HOST,
    Allocator,
    allocation_of,
    drop_values,
    label,
    on_host,
    stand_in_of,
)

aten = torch.ops.aten
MOST_FLOATS = 2**10
"""The largest result that is computed, in elements."""
_MOST_INTEGERS = 2**22
"""The same for integers and booleans, and for floats that are made of those alone."""
_MOST_BYTES_FOR_A_SHAPE = 2**28
_RESIZES = (aten.resize_, aten.resize_as_)


class DryRunMode(TorchDispatchMode):
    """Runs every operator on plain tensors. A subclass, such as DTensor, first turns its operators into those."""

    def __init__(self, allocator: Allocator, on_read: Callable[[], None]) -> None:
        """`on_read` is called whenever a made-up float leaves torch as a number."""
        super().__init__()
        self._on_read = on_read
        self._allocator, self._ledger = allocator, allocator.ledger
        self.is_in_worker = False
        """Whether this is a loader's worker, which computes its batches as usual."""

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out global shapes with torch's fake tensors, which a job does not allocate either.
        if self.is_in_worker or torch_private.is_in_fake_mode():
            return func(*args, **kwargs)
        if not all(map(is_plain, types)):
            return NotImplemented
        if torch_private.is_composite(func):
            with self:  # inference mode has skipped autograd, which otherwise decomposes it
                return torch_private.call_composite(func, *args, **kwargs)
        if func.namespace == "fabric":  # its operators hold collectives
            with self:
                return torch_private.call_cpu_kernel(func, *args, **kwargs)
        with torch_private.without_torch_function():
            result = self._run(func, args, kwargs)
            self._label(func, args, result)
        return result

    def _label(self, operator: Any, args: Any, result: Any) -> None:
        if torch_private.is_accumulating_gradient():
            for tensor in tensors_in((args, result)):
                if not _is_parameter(tensor):
                    label(tensor, Part.GRADIENTS)
        elif operator.overloadpacket is torch_private.to_copy and _is_parameter(args[0]):  # autocast's copy of a weight
            label(result, Part.PARAMETERS)

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = operator.overloadpacket
        if _is_view(operator):
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            self._ledger.sent += collectives.bytes_sent(operator, args, kwargs)
            if operator.namespace == "c10d":
                return collectives.echo(operator, args, lambda *pair: self._run(aten.copy_.default, pair, {}))
            if packet.__name__ == "wait_tensor":
                return args[0]
        if packet is aten.index:  # a mask's values give the shape
            args = (args[0], [index for given in args[1] for index in _as_indices(given)])
        tensors = tensors_in((args, kwargs))
        device = kwargs.get("device") or _device_of(tensors)
        if device is None or device.type == "meta":
            return operator(*args, **kwargs)
        if packet is torch_private.item:
            if _is_float(args[0]) and stand_in_of(args[0]) is not None:
                self._on_read()
            return operator(made_up.filled(args[0]))
        if packet is torch_private.unscale_and_check:  # an overflow would skip the step
            return None
        # Operators such as `zeros_like` do not read their argument.
        read = [] if packet.__name__.startswith("new_") or packet.__name__.endswith("_like") else tensors
        has_values = all(stand_in_of(tensor) is None for tensor in read)
        if packet is aten.equal and not has_values:
            return args[0].shape == args[1].shape

        try:
            shapes = shapes_of(operator, args, kwargs)
        except Exception:
            if not has_values and sum(tensor.nbytes for tensor in tensors) > _MOST_BYTES_FOR_A_SHAPE:
                raise
            return self._compute(operator, args, kwargs, device, has_values)
        if shapes.is_view:
            return operator(*args, **kwargs)
        if torch_private.is_mutable(operator):
            for tensor, wanted in zip(tensors, shapes.inputs, strict=True):
                if tensor.shape != wanted.shape:
                    self._resize(tensor, wanted)
            has_values = all(stand_in_of(tensor) is None for tensor in read)
        new = [like for like in tensors_in(shapes.result) if shapes.position_of(like) is None]
        if has_values and all(_is_small(like, read) for like in new):
            return self._compute(operator, args, kwargs, device, has_values)
        if torch_private.is_mutable(operator):
            for tensor in written_arguments(operator, args, kwargs):
                if _is_float(tensor) and stand_in_of(tensor) is None:
                    drop_values(tensor)
        return self._make_up(operator, args, kwargs, device, shapes)

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any], device: torch.device, is_true: bool) -> Any:
        """Run the CPU's kernel. Unless the result `is_true`, it is run on stand-ins, to learn the shapes."""
        given = tensors_in((args, kwargs))
        args, kwargs = map_tensors(_for_kernel, (args, with_device(kwargs, HOST)))
        originals = dict(zip(map(id, tensors_in((args, kwargs))), given, strict=True))

        def place(values: Tensor) -> Tensor:
            if id(values) in originals:
                return originals[id(values)]
            if not is_true and _is_float(values):
                return self._allocator.without_values(values, device)
            if "empty" in operator.__name__:
                values.zero_()  # a load or a message that would fill it may be skipped
            return self._allocator.holding(values, device)

        return map_tensors(place, operator(*args, **kwargs))

    def _make_up(self, operator: Any, args: Any, kwargs: dict[str, Any], device: torch.device, shapes: Shapes) -> Any:
        tensors = tensors_in((args, kwargs))

        def make(like: Tensor) -> Tensor:
            if (position := shapes.position_of(like)) is not None:
                return tensors[position]
            if _is_float(like):
                return self._allocator.without_values(like, device)
            if not _is_small(like, tensors):
                return self._allocator.without_values(like, device, made_up.whole_number(operator, args, kwargs))
            values = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=HOST)
            if made_up.chooses_indices(operator, like):
                values.copy_(made_up.indices_in_turn(operator, args, kwargs, like))
            else:
                values.fill_(made_up.whole_number(operator, args, kwargs))
            return self._allocator.holding(values, device)

        return map_tensors(make, shapes.result)

    def _resize(self, tensor: Tensor, like: Tensor) -> None:
        """Give a tensor another shape, as `resize_` and `out=` do."""
        if (tensor.storage_offset() + like.numel()) * like.itemsize <= tensor.untyped_storage().nbytes():
            tensor.as_strided_(like.shape, like.stride())
        elif _is_small(like, []) and stand_in_of(tensor) is None:
            values = on_host(tensor).clone().resize_(like.shape)
            tensor.set_(self._allocator.holding(values, tensor.device))  # type: ignore[call-overload]
        else:
            tensor.set_(self._allocator.without_values(like, tensor.device))  # type: ignore[call-overload]


@cache
def _is_view(operator: Any) -> bool:
    return operator.is_view or (torch.Tag.inplace_view in operator.tags and operator.overloadpacket not in _RESIZES)


def _device_of(tensors: list[Tensor]) -> torch.device | None:
    """Where an operator's results are. A scalar on the host may be used with tensors on the GPU."""
    if not tensors:
        return None
    return GPU if not tensors[0].is_meta and any(tensor.device == GPU for tensor in tensors) else tensors[0].device


def _for_kernel(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return tensor
    return on_host(tensor) if stand_in_of(tensor) is None else made_up.filled(tensor)


def _as_indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
    if index is None or index.dtype != torch.bool or index.is_meta or not index.dim():
        return (index,)
    return made_up.filled(index).nonzero(as_tuple=True)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_small(result: Tensor, inputs: list[Tensor]) -> bool:
    is_from_integers = bool(inputs) and not any(map(_is_float, inputs))
    return result.numel() <= (_MOST_INTEGERS if is_from_integers or not _is_float(result) else MOST_FLOATS)


def _is_parameter(tensor: Tensor) -> bool:
    allocation = allocation_of(tensor)
    return allocation is not None and allocation.part is Part.PARAMETERS
