"""Building a model whose weights take no memory, and yet are initialised as its constructor says.

Inside `deferring()`, a floating-point `torch.empty`, and any other new floating-point matrix, is a `DeferredTensor`.
That is a tensor subclass which records what is done to it, inside the block and after it:

- A view, a copy and a write in place are recorded. Inside the block, so is an operation that makes matrices from
  deferred tensors alone, such as `torch.randn(m, n) * 0.02`.
- Any other operation needs values, which are computed for it from the record (`replay`) and then dropped.
- Code that reaches a tensor's memory, as NumPy does, gives it memory for good.

Set-up takes over from there (`materialize`).
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from typing_extensions import override

from fabric._core.tensors import torch_private
from fabric._core.tensors.operator_arguments import tensors_in, with_device
from fabric._core.tensors.torch_private import tree_flatten, tree_map_only
from fabric._setup import replay
from fabric._setup.replay import DirectRead, Fill, Operand, Step
from fabric.errors import ConfigError

aten = torch.ops.aten

_ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FILLS = {aten.normal_.default, aten.uniform_.default, aten.zero_.default, aten.fill_.Scalar}
_CPU, _META = torch.device("cpu"), torch.device("meta")
_MOST_REPLAYS = 16
"""A tensor that is read more often than this is in use, as a model that is never set up is, and gets memory."""
_REFUSED_BY_TORCH = ("incompatible tensor type", "python object of type DeferredTensor")
"""From torch's errors for `plain.data = deferred`, and for making a subclass of `nn.Parameter` from a deferred one."""


@contextmanager
def deferring() -> Iterator[None]:
    """The block of `fabric.init_module(empty_init=True)`."""
    try:
        with _DeferNewTensors():
            yield
    except RuntimeError as error:
        if any(words in str(error) for words in _REFUSED_BY_TORCH):
            raise _cannot_follow("becomes the data of a plain tensor, or of a subclass of nn.Parameter") from error
        raise


def _cannot_follow(what: str) -> ConfigError:
    return ConfigError(f"A tensor that was built empty {what}, which fabric cannot record. Pass empty_init=False.")


def is_deferring() -> bool:
    """Whether this thread is inside `deferring()`."""
    return any(isinstance(mode, _DeferNewTensors) for mode in torch_private.dispatch_modes())


class _DeferNewTensors(torch_private.TorchDispatchMode):
    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DeferredTensor in types:
            return _dispatch(func, args, kwargs, in_block=True)
        is_factory = "device" in kwargs and (func.overloadpacket in _ALLOCATING or not tensors_in(args))
        if is_factory and not types and (deferred := _defer_results(func, args, kwargs, in_block=True)) is not None:
            return deferred
        return func(*args, **kwargs)


@dataclass
class Record:
    """What is known of one storage, which a deferred tensor shares with its views."""

    device: torch.device = _CPU
    writer: Step | None = None
    is_loaded: bool = False
    """Whether its values come from a file or a state dict, and not from initialisation."""
    writes: int = 0
    """How often it has been written to since it was made, not counting loads."""
    replays: int = 0
    memory: UntypedStorage | None = None
    """Once it has this, operations run on it at once."""


def _with_memory(name: str) -> Callable[..., Any]:
    """A method of tensors that bypasses torch's operators."""
    return lambda self, *args, **kwargs: getattr(self.give_memory(), name)(*args, **kwargs)


class DeferredTensor(Tensor):
    """A tensor that has a `Record` in place of memory.

    It shows the device that it was made for, and not `meta`, whose tensors `trunc_normal_` and peft do not initialise.
    Inside, it is a meta tensor, so that torch refuses `plain.data = deferred` and never follows a null pointer.
    """

    meta_tensor: Tensor
    record: Record

    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, meta_tensor: Tensor, record: Record) -> "DeferredTensor":
        tensor = torch_private.subclass_with_own_device(cls, meta_tensor)
        tensor.meta_tensor, tensor.record = meta_tensor, record
        return tensor

    @classmethod
    @override
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {}, in_block=False)

    def operand(self) -> Operand:
        """This tensor as it is now."""
        return Operand(self.meta_tensor, self.record.writer)

    def compute(self) -> Tensor:
        """Its values, as a plain tensor."""
        self.record.replays += 1
        if self.record.memory is None and self.record.replays <= _MOST_REPLAYS:
            return replay.replay(self.operand()).to(self.record.device)
        return self.give_memory()

    def give_memory(self) -> Tensor:
        """Stop recording, and return a plain tensor that shares its memory from now on."""
        if self.record.memory is None:
            memory = replay.replay(self.operand()).untyped_storage().to(device=self.record.device)
            self.record.memory, self.record.writer = memory, None
        return replay.view_like(self.meta_tensor, self.record.memory)

    @property  # type: ignore[explicit-override]
    @override
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        deferred = other if isinstance(other, DeferredTensor) else holding(other)
        _DATA.__set__(self, deferred)
        self.meta_tensor, self.record = deferred.meta_tensor, deferred.record

    @override
    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """`nn.Parameter.__new__` calls this and returns the tensor itself, so a subclass would be dropped silently."""
        caller = sys._getframe(1)
        if caller.f_code is nn.Parameter.__new__.__code__ and (kind := caller.f_locals["cls"]) is not nn.Parameter:
            raise _cannot_follow(f"becomes a {kind.__name__}, a subclass of nn.Parameter")
        return super().requires_grad_(requires_grad)

    numpy, data_ptr, untyped_storage = map(_with_memory, ("numpy", "data_ptr", "untyped_storage"))
    apply_, map_, __dlpack__ = map(_with_memory, ("apply_", "map_", "__dlpack__"))

    @override
    def tolist(self) -> Any:
        return self.compute().tolist()

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return in_role_of(self, self.detach().clone())

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        return in_role_of(self, self.compute()).__reduce_ex__(protocol)

    @override
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredTensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


_DATA: Any = vars(Tensor.__base__)["data"]


def unwritten(shape: torch.Size, dtype: torch.dtype) -> DeferredTensor:
    """A deferred `torch.empty`."""
    return DeferredTensor(torch.empty(shape, dtype=dtype, device="meta"), Record())


def holding(values: Tensor) -> DeferredTensor:
    """A deferred tensor that gets its values from a plain one, which is neither copied now nor written to later."""
    deferred = unwritten(values.shape, values.dtype)
    if not values.is_meta:
        deferred.record.writer = Step(aten.copy_.default, (deferred.operand(), values.detach()))
        deferred.record.device, deferred.record.is_loaded = values.device, True
    return deferred


def in_role_of(tensor: Tensor, data: Tensor) -> Any:
    """`data` with the attributes of `tensor`, and as a parameter if that is one."""
    result = nn.Parameter(data.detach(), tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data.detach()
    own = ("meta_tensor", "record", torch_private.PARAMETER_FLAG)
    vars(result).update({name: value for name, value in vars(tensor).items() if name not in own})
    return result


def load_later(tensor: Any, stored: Any) -> None:
    """Record that a deferred tensor, or a parameter on the meta device, gets the values `stored` in a file."""
    if tensor.is_meta:  # in place, so that ties and optimizers still point to it
        torch.utils.swap_tensors(tensor, in_role_of(tensor, unwritten(tensor.shape, tensor.dtype)))
    if tensor.record.memory is not None:
        DirectRead(stored)(tensor.give_memory())
    else:
        tensor.record.writer = Step(DirectRead(stored), (_overwritten(tensor),))
    tensor.record.is_loaded = True


def _dispatch(operator: Any, args: Any, kwargs: dict[str, Any], in_block: bool) -> Any:
    """Record or run an operator that has a deferred tensor among its arguments."""
    if operator is torch.ops.prim.device.default:
        return args[0].record.device
    if operator is aten.detach.default:  # as for each `.data`, and each entry of a state dict
        return DeferredTensor(args[0].meta_tensor, args[0].record)
    if operator in _FILLS and _is_recording(args[0]) and args[0].numel():  # most of what a constructor does
        return _record_write(operator, args, kwargs)
    if torch.Tag.inplace_view in operator.tags:
        return _reshape_in_place(operator, args, kwargs)
    name = operator.overloadpacket.__name__
    if isinstance(args[0], DeferredTensor) and (name.startswith("new_") or name.endswith("_like")):
        args = (DeferredTensor(args[0].meta_tensor, Record(args[0].device)), *args[1:])  # its values are not needed
    written = torch_private.written_arguments(operator, args, kwargs)
    if operator.namespace == "c10d":  # a collective writes without saying so
        written = tensors_in(args)
    elif not written and (results := _defer_results(operator, args, kwargs, in_block)) is not None:
        return results
    elif len(written) == 1 and written[0] is args[0] and _is_worth_recording(operator, *tensors_in((args, kwargs))):
        return _record_write(operator, args, kwargs)
    return _run_now(operator, args, kwargs, written)


def _is_worth_recording(operator: Any, target: Any, *others: Tensor) -> bool:
    """The record of a write keeps its plain arguments. A series of large ones would outgrow the tensor itself."""
    if not _is_recording(target):
        return False
    kept = sum(tensor.nbytes for tensor in others if not _is_recording(tensor))
    return operator is aten.copy_.default or kept < target.meta_tensor.untyped_storage().nbytes()


def _reshape_in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """An operator such as `t_`, which changes how a tensor views its storage."""
    tensor, *others = args
    is_deferred = isinstance(tensor, DeferredTensor)
    if is_deferred and operator is aten.set_.source_Tensor:
        tensor.data = others[0]
    elif is_deferred and operator.overloadpacket not in (aten.set_, aten.resize_, aten.resize_as_):
        tensor.data = DeferredTensor(operator(tensor.meta_tensor.detach(), *others, **kwargs), tensor.record)
    else:
        raise _cannot_follow(f"is given to {operator.overloadpacket.__name__}()")
    return tensor


def _defer_results(operator: Any, args: Any, kwargs: dict[str, Any], in_block: bool) -> Any:
    """The results of an operator that writes to no argument, as deferred tensors. None if it is to run now."""
    inputs, allocates = tensors_in((args, kwargs)), operator.overloadpacket in _ALLOCATING
    deferred = [tensor for tensor in inputs if isinstance(tensor, DeferredTensor)]
    has_plain_input = any(tensor.dim() for tensor in inputs if not isinstance(tensor, DeferredTensor))
    if operator.namespace != "aten" or (has_plain_input and not allocates):
        return None
    try:
        meta_args, meta_kwargs = args, kwargs
        if deferred:
            meta_args, meta_kwargs = tree_map_only(DeferredTensor, lambda tensor: tensor.meta_tensor, (args, kwargs))
        results = operator(*meta_args, **with_device(meta_kwargs, _META))
    except (RuntimeError, NotImplementedError):  # the shape depends on the values, or the arguments are wrong
        return None
    metas = [results] if isinstance(results, Tensor) else tree_flatten(results)[0]
    if not metas or not all(isinstance(meta, Tensor) and meta.layout == torch.strided for meta in metas):
        return None
    for tensor in deferred:
        if metas[0].untyped_storage() is tensor.meta_tensor.untyped_storage():
            return tree_map_only(Tensor, partial(DeferredTensor, record=tensor.record), results)
    if not all(map(_is_recording, deferred)) or not all(meta.numel() for meta in metas):
        return None
    if not deferred and not metas[0].is_floating_point():
        return None
    device = torch.empty(0, device=kwargs.get("device") or (deferred or inputs)[0].device).device  # with its index
    if device == _META:
        return results
    if torch_private.makes_a_copy(operator):
        copy = DeferredTensor(results, Record(device))
        _record_write(aten.copy_.default, (copy, args[0]), {})
        copy.record.writes = deferred[0].record.writes if deferred else 0
        return copy
    if allocates:
        return DeferredTensor(results, Record(device))
    if not in_block or any(meta.dim() < 2 for meta in metas):
        return None
    step = _step(operator, args, kwargs if inputs else kwargs | {"dtype": metas[0].dtype}, metas)
    return tree_map_only(Tensor, lambda meta: DeferredTensor(meta, Record(device, step)), results)


def _record_write(operator: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Record an operator that writes to its first argument. What it overwrites in full is never computed."""
    target, record = args[0], args[0].record
    if operator in _FILLS and target.dim() and target.numel():
        name, seed = operator.overloadpacket.__name__, _draw_seed(operator, kwargs)
        fill = Fill(name, tuple(args[1:]), seed, target.shape, target.dtype)
        record.writer = Step(DirectRead(fill), (_overwritten(target),))
        record.is_loaded &= not _is_whole(target)
    elif operator is aten.copy_.default and _is_whole(target) and isinstance(args[1], Tensor):
        record.writer = _copy_step(target, args[1])
        record.is_loaded = not isinstance(args[1], DeferredTensor) or args[1].record.is_loaded
    else:
        record.writer = _step(operator, args, kwargs)
    record.writes += not record.is_loaded
    return target


def _copy_step(target: DeferredTensor, source: Any) -> Step | None:
    """A copy of what can be read directly can be read directly too, and a copy of nothing is nothing."""
    if _is_recording(source):
        if source.record.writer is None:
            return None
        if source.shape == target.shape and (read := replay.direct_read(source.operand())):
            return Step(read, (_overwritten(target),))
    return Step(aten.copy_.default, (_overwritten(target), _snapshot(source)))


def _step(operator: Any, args: Any, kwargs: dict[str, Any], results: Any = ()) -> Step:
    seed = _draw_seed(operator, kwargs)
    args, kwargs = tree_map_only(Tensor, _snapshot, (args, with_device(kwargs, _CPU)))
    if "generator" in kwargs:
        kwargs["generator"] = None
    return Step(operator, args, kwargs, seed, results)


def _draw_seed(operator: Any, kwargs: dict[str, Any]) -> int | None:
    """A random operator takes just one number from its generator."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    generator = kwargs.get("generator") or torch.default_generator
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _snapshot(tensor: Any) -> Operand | Tensor:
    if _is_recording(tensor):
        return tensor.operand()
    return (tensor.compute() if isinstance(tensor, DeferredTensor) else tensor.detach()).to("cpu", copy=True)


def _overwritten(tensor: DeferredTensor) -> Operand:
    """A tensor whose elements are all about to be replaced. If they fill its storage, no earlier step is needed."""
    return Operand(tensor.meta_tensor, None) if _is_whole(tensor) else tensor.operand()


def _run_now(operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """Run an operator on values. A deferred tensor that it writes to gets memory."""
    targets = {tensor: tensor.give_memory() for tensor in written if isinstance(tensor, DeferredTensor)}
    args, kwargs = tree_map_only(DeferredTensor, lambda t: targets[t] if t in targets else t.compute(), (args, kwargs))
    results = operator(*args, **kwargs)
    if any(tensor.shape != plain.shape for tensor, plain in targets.items()):
        raise _cannot_follow(f"is resized by {operator.overloadpacket.__name__}()")
    wrappers = {plain: tensor for tensor, plain in targets.items()}
    return tree_map_only(Tensor, lambda result: wrappers.get(result, result), results)


def _is_recording(tensor: Any) -> bool:
    return isinstance(tensor, DeferredTensor) and tensor.record.memory is None


def _is_whole(tensor: DeferredTensor) -> bool:
    return tensor.meta_tensor.nbytes == tensor.meta_tensor.untyped_storage().nbytes()
