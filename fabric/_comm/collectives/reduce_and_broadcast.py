"""The collectives on nested data, written once for every transport.

The tensors and numbers in a user's data are its *leaves*. Leaves are matched between ranks by their path, such as
`data["loss"]`, never by the order of a dict. Those of one dtype are joined into one flat tensor, so that they take one
collective. Nothing here reads a tensor that is on a device, so the host never waits for the device.

A Python float is a leaf of fp64. Where the device has no fp64, it stays on the CPU, and travels as a message.
"""

import functools
import hashlib
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fabric._comm.collectives.checks import Describe, check_same, checked_exchange
from fabric._comm.transports.base import Transport
from fabric._core.config.settings import choose
from fabric._core.tensors import torch_private, tree
from fabric._core.tensors.flat import buckets, flatten, unflatten
from fabric._core.tensors.packing import pack, unpack
from fabric._core.tensors.shards import full_tensor
from fabric.errors import ConfigError

T = TypeVar("T")
_REDUCE_OPS = ("sum", "mean", "avg", "min", "max", "product")
_NUMPY_OPS: dict[str, Any] = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
_INLINE_BYTES = 960  # this much data travels inside the message that checks the call, and needs no collective
_USUAL_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_LENGTH_BYTES = 8
_BROADCAST_BUCKET_BYTES = 2**22  # a larger tensor goes alone, and is not copied


class _Layout(NamedTuple):
    """What follows from the paths, shapes and dtypes of some leaves, whatever their order."""

    digest: str
    indices_by_dtype: list[list[int]]
    all_scalars: bool


@functools.lru_cache(256)
def _layout(paths: tuple[tree.Path, ...], specs: tuple[tuple[torch.Size, torch.dtype, bool], ...]) -> _Layout:
    """`specs` has each leaf's shape, its dtype, and whether it is on the CPU."""
    order = sorted(range(len(paths)), key=lambda index: repr(paths[index]))
    by_dtype: dict[tuple[torch.dtype, bool], list[int]] = {}
    for index in order:
        _, dtype, is_cpu = specs[index]
        by_dtype.setdefault((dtype, is_cpu), []).append(index)
    described = repr([(paths[index], specs[index]) for index in order])
    digest = hashlib.blake2b(described.encode(), digest_size=8).hexdigest()
    return _Layout(digest, list(by_dtype.values()), all_scalars=not any(shape for shape, _, _ in specs))


class Leaves:
    """The tensors and numbers in nested data. `call` is the collective's name, for the error about anything else."""

    def __init__(self, call: str, data: Any, device: torch.device, supports_float64: bool) -> None:
        self.data = data
        self.on_cpu = device.type == "cpu"
        self.paths: list[tree.Path] = []
        self.originals: list[Any] = []
        self.tensors: list[Tensor] = []
        """Each leaf as a tensor on the device: the original itself, if it is one already."""
        for path, leaf in tree.leaves(data):
            if leaf is None:
                continue
            is_ready = type(leaf) is Tensor and leaf.device == device
            self.paths.append(path)
            self.originals.append(leaf)
            self.tensors.append(leaf if is_ready else _to_tensor(call, path, leaf, device, supports_float64))
        specs = [(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in self.tensors]
        self.layout = _layout(tuple(self.paths), tuple(specs))

    def describe(self) -> list[str]:
        """A line for each leaf, for the error about ranks whose tensors differ."""
        pairs = zip(self.paths, self.tensors, strict=True)
        return [f"{tree.show_path(path)} is {tensor.dtype} of shape {list(tensor.shape)}" for path, tensor in pairs]

    def replaced(self, results: dict[int, Tensor]) -> Any:
        """The data, with the leaves of these indices replaced."""
        by_path = {self.paths[index]: result for index, result in results.items()}
        return tree.map_leaves(lambda path, leaf: by_path.get(path, leaf), self.data)


def _to_tensor(call: str, path: tree.Path, leaf: Any, device: torch.device, supports_float64: bool) -> Tensor:
    if isinstance(leaf, Tensor):
        return full_tensor(leaf).to(device)
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
        tensor = torch.from_numpy(np.array(leaf))
        is_double = tensor.dtype in (torch.float64, torch.complex128)
        return tensor if is_double and not supports_float64 else tree.move(tensor, device)
    # These fill on the device, where a copy would make the host wait.
    if isinstance(leaf, int):
        return torch.full((), leaf, device=device)
    if isinstance(leaf, float | complex):
        dtype = torch.float64 if isinstance(leaf, float) else torch.complex128
        return torch.full((), leaf, dtype=dtype, device=device if supports_float64 else "cpu")
    raise ConfigError(
        f"{call} takes tensors and numbers, but {tree.show_path(path)} is a {type(leaf).__name__}. "
        "fabric.gather() collects any object."
    )


def parse_reduce_op(reduce_op: Any) -> str:
    """One of "sum", "mean", "min", "max" and "product", from whatever the user gave."""
    if reduce_op is None:
        return "sum"
    if isinstance(reduce_op, ReduceOp | ReduceOp.RedOpType):
        for name in _REDUCE_OPS:
            if name != "mean" and reduce_op == getattr(ReduceOp, name.upper()):
                reduce_op = name
                break
    if not (isinstance(reduce_op, str) and reduce_op in _REDUCE_OPS):
        reduce_op = choose("reduce_op", reduce_op, _REDUCE_OPS)
    return "mean" if reduce_op == "avg" else reduce_op


def reduce_flats(transport: Transport, leaves: Leaves, flats: list[Tensor], op: str, counts: bool) -> list[Tensor]:
    """Check the call, and reduce contiguous tensors. Only the mean of integers is not left in place."""

    def describe() -> list[str]:
        return [f"reduce_op={op!r}", *leaves.describe()]

    if not counts and op in ("sum", "product"):
        for flat in flats:
            flat.fill_(0 if op == "sum" else 1)
    subject = op + leaves.layout.digest
    transport_op = "sum" if op == "mean" else op
    if transport.size > 1 and leaves.on_cpu and _fits_inline(transport, flats):
        _reduce_inline(transport, flats, transport_op, subject, describe)
    elif transport.size > 1:
        check_same(transport, leaves.on_cpu, subject, describe)
        for flat in flats:
            if flat.is_cpu and not leaves.on_cpu:
                _reduce_inline(transport, [flat], transport_op, subject, describe)
            else:
                reduce_in_place(transport, flat, transport_op)
    if op != "mean":
        return flats
    return [flat.div_(transport.size) if _is_inexact(flat.dtype) else flat / transport.size for flat in flats]


def _fits_inline(transport: Transport, flats: list[Tensor]) -> bool:
    """Inline, each rank receives every rank's values. Between many ranks that pays only where gloo lacks a dtype."""
    if sum(flat.nbytes for flat in flats) > _INLINE_BYTES:
        return False
    return transport.channel.exchanges_cheaply or any(flat.dtype not in _USUAL_DTYPES for flat in flats)


def _reduce_inline(transport: Transport, flats: list[Tensor], op: str, subject: str, describe: Describe) -> None:
    """Send a few values inside the check's own message, and reduce them with NumPy, whose calls cost least."""
    arrays = [flat.numpy() for flat in flats]
    payloads = checked_exchange(transport, subject, b"".join(array.tobytes() for array in arrays), describe)
    offset = 0
    with np.errstate(all="ignore"):
        for array in arrays:
            rows = [np.frombuffer(payload, array.dtype, array.size, offset) for payload in payloads]
            array.flat[:] = functools.reduce(_NUMPY_OPS[op], rows)
            offset += array.nbytes


def reduce_in_place(transport: Transport, tensor: Tensor, op: str) -> None:
    """Reduce one contiguous tensor. As in `torch.max` and `torch.min`, a NaN on any rank gives a NaN."""
    if op not in ("min", "max") or not tensor.is_floating_point():
        transport.all_reduce(tensor, op)
        return
    # Backends keep or drop a NaN depending on which rank has it. So a mark for each NaN is reduced beside the values.
    marks = tensor.isnan().to(tensor.dtype)
    both = torch.stack([tensor, marks if op == "max" else -marks])
    transport.all_reduce(both, op)
    tensor.copy_(both[0].masked_fill(both[1] != 0, torch.nan))


def resolved(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds its values. That of `x.conj()` does not: torch only sets a flag on it."""
    return tensor.resolve_conj().resolve_neg()


def is_resolved(tensor: Tensor) -> bool:
    """Whether a tensor is its own `resolved`."""
    return not (tensor.is_conj() or tensor.is_neg())


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def accumulation_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    """A dtype in which the running sum neither overflows nor loses small terms."""
    if dtype.itemsize < 4 or (op == "mean" and dtype == torch.int32):
        return torch.float32 if dtype.is_floating_point else torch.int64
    return dtype


def keeps_dtype(dtype: torch.dtype, op: str) -> bool:
    """Whether the result has the input's dtype. The mean of integers and the sum of booleans do not."""
    if op == "mean":
        return _is_inexact(dtype)
    return not (op == "sum" and dtype == torch.bool)


def is_writable(leaf: Any) -> bool:
    """Whether a leaf is a tensor that may receive its result in place."""
    if type(leaf) not in (Tensor, torch.nn.Parameter) or leaf.requires_grad:
        return False
    # An expanded tensor has fewer elements in memory than it shows. On XLA, only its base reveals that.
    if leaf.ndim and (0 in leaf.stride() or torch_private.view_base(leaf).numel() < leaf.numel()):
        return False
    return not leaf.is_inference() or torch.is_inference_mode_enabled()


def can_reduce_in_place(leaves: Leaves, op: str) -> bool:
    """Whether the data is one tensor that can be reduced in its own memory, with no copy."""
    if len(leaves.tensors) != 1:
        return False
    original, tensor = leaves.originals[0], leaves.tensors[0]
    if tensor is not original or not tensor.is_contiguous() or not (is_writable(tensor) and is_resolved(tensor)):
        return False
    return keeps_dtype(tensor.dtype, op) and accumulation_dtype(tensor.dtype, op) == tensor.dtype


def broadcast(transport: Transport, device: torch.device, obj: T, src: int) -> T:
    """Rank `src`'s object. Its tensors travel as tensors and arrive on `device`; the rest is pickled."""
    if transport.size == 1:
        return tree.map_tensors(lambda tensor: tensor.to(device), obj)
    message, tensors = pack(obj) if transport.rank == src else (b"", [])
    if transport.rank == src:  # the tensors' outline comes after the skeleton, whose reader stops at its own end
        outline = pickle.dumps([(tensor.shape, tensor.dtype) for tensor in tensors])
        message += outline + len(message).to_bytes(_LENGTH_BYTES, "little")
    is_inline = len(message) <= _INLINE_BYTES and transport.channel.exchanges_cheaply
    inline = checked_exchange(transport, src, message if is_inline else b"", lambda: [f"src={src}"])[src]
    message = inline or transport.channel.broadcast(message, src)
    if transport.rank == src:
        on_device = [resolved(tensor.to(device)) for tensor in tensors]
    else:
        outline = message[int.from_bytes(message[-_LENGTH_BYTES:], "little") :]
        on_device = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pickle.loads(outline)]
    broadcast_coalesced(transport, on_device, src)
    if transport.rank == src and all(tensor.device == device for tensor in tensors):
        return obj
    return unpack(message, on_device, device)


def broadcast_coalesced(transport: Transport, tensors: Iterable[Tensor], src: int) -> None:
    """See `Communicator.broadcast_coalesced`."""
    if transport.size == 1:
        return
    for bucket in buckets([tensor.data for tensor in tensors], _BROADCAST_BUCKET_BYTES):
        if transport.needs_device_copy(bucket[0]):
            for tensor in bucket:  # one at a time, so that a save does not raise the peak of device memory
                _broadcast_bucket(transport, [tensor], src)
        else:
            _broadcast_bucket(transport, bucket, src)


def _broadcast_bucket(transport: Transport, bucket: list[Tensor], src: int) -> None:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        transport.broadcast(bucket[0], src)
        return
    flat = flatten(bucket)
    transport.broadcast(flat, src)
    if transport.rank != src:
        torch_private.foreach_copy_(bucket, unflatten(flat, bucket))
