"""The record of how a deferred tensor gets its values, and computing them from it.

An `Operand` is a tensor at one moment, and points to the `Step` that last wrote to its storage. Steps point to their
operands in turn. `replay` runs the steps that an operand can reach, in their original order. A step that draws random
numbers has a seed of its own, so it gives the same values whichever other steps run.

Most weights have a single step, which is a `DirectRead` of a file or of a `Fill`. A rank then gets its shard alone.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fabric._core.tensors import shards, torch_private

UNINITIALIZED_BYTE = 255
"""What memory is filled with until something writes to it. It is NaN in every floating-point type."""
_BLOCK_SIZE = 2**18
"""A `Fill` draws about this many values from each seed."""


@dataclass(frozen=True, eq=False, repr=False)
class Operand:
    """A tensor as it was at one moment."""

    meta: Tensor
    """Its shape, strides and dtype, on the meta device. Views of one tensor share this one's storage."""
    writer: "Step | None"


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One operation. Among its arguments, an `Operand` stands for a deferred tensor, and a tensor is a constant."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    results: Sequence[Tensor] = ()
    """The meta tensors of the new tensors that it returns. An operation in place has none."""
    number: int = field(default_factory=itertools.count().__next__)

    def operands(self) -> list[Operand]:
        """The deferred tensors that it reads or writes."""
        leaves, _ = torch_private.tree_flatten((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Operand)]


def replay(operand: Operand) -> Tensor:
    """The operand's values, in new CPU memory. A tensor on the way is freed after the last step that uses it."""
    memory: dict[UntypedStorage, UntypedStorage] = {}

    def real(meta: Tensor) -> Tensor:
        key = meta.untyped_storage()
        if key not in memory:
            uninitialized = torch.full((key.nbytes(),), UNINITIALIZED_BYTE, dtype=torch.uint8, device="cpu")
            memory[key] = uninitialized.untyped_storage()
        return view_like(meta, memory[key])

    steps = _steps_behind(operand)
    last_use = {used.meta.untyped_storage(): step for step in steps for used in step.operands()}
    last_use.pop(operand.meta.untyped_storage(), None)
    with torch_private.no_dispatch_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for step in steps:
            _run(step, real)
            for key in [key for key in memory if last_use.get(key) is step]:
                del memory[key]
        return real(operand.meta)


def _steps_behind(operand: Operand) -> list[Step]:
    found: set[Step] = set()
    waiting = [operand]
    while waiting:
        step = waiting.pop().writer
        if step is not None and step not in found:
            found.add(step)
            waiting += step.operands()
    return sorted(found, key=lambda step: step.number)


def _run(step: Step, real: Callable[[Tensor], Tensor]) -> None:
    args, kwargs = torch_private.tree_map_only(Operand, lambda used: real(used.meta), (step.args, step.kwargs))
    with torch.random.fork_rng(devices=[], enabled=step.seed is not None):
        if step.seed is not None:
            torch.default_generator.manual_seed(step.seed)
        results, _ = torch_private.tree_flatten(step.function(*args, **kwargs))
    for meta, result in zip(step.results, results, strict=False):
        real(meta).copy_(result)


def view_like(meta: Tensor, storage: UntypedStorage) -> Tensor:
    """A tensor that views `storage` as `meta` views its own."""
    return torch.empty(0, dtype=meta.dtype, device=storage.device).set_(storage, *_geometry(meta))


def _geometry(meta: Tensor) -> tuple[Any, ...]:
    return meta.storage_offset(), meta.shape, meta.stride()


@dataclass(frozen=True)
class Fill:
    """A tensor that one method has filled, as in `torch.empty(shape).normal_()`. Each block of rows has a seed."""

    method: str
    args: tuple[float, ...]
    seed: int | None
    shape: torch.Size
    dtype: torch.dtype

    def check(self) -> None:
        """Raise what drawing would raise."""
        getattr(torch.empty(0, dtype=self.dtype, device="cpu"), self.method)(*self.args)

    def read_into(self, target: Tensor, index: tuple[slice, ...]) -> None:
        """Fill `target` with one region of the tensor, and draw only the blocks that it lies in."""
        rows, start, stop = math.ceil(_BLOCK_SIZE / self.shape[1:].numel()), index[0].start, index[0].stop
        for first in range(start - start % rows, stop, rows):
            block = torch.empty(min(rows, self.shape[0] - first), *self.shape[1:], dtype=self.dtype, device="cpu")
            random = (
                {} if self.seed is None else {"generator": torch.Generator().manual_seed(self.seed + first // rows)}
            )
            getattr(block, self.method)(*self.args, **random)
            wanted = block[(slice(max(start - first, 0), stop - first), *index[1:])]
            target.narrow(0, max(first - start, 0), len(wanted)).copy_(wanted)


@dataclass(frozen=True)
class DirectRead:
    """Values of which any region can be had alone, and the dtypes that they have been cast to since, in order."""

    origin: Any
    """A `Fill`, a tensor that is mapped from a file, or a lazy one: see `shards.read_into`."""
    casts: tuple[torch.dtype, ...] = ()

    def __call__(self, target: Tensor) -> None:
        """Fill a plain tensor, or this rank's shard of a DTensor."""
        self.into(shards.to_local(target).detach(), shards.slices(shards.shard_bounds(target)))

    def into(self, local: Tensor, index: tuple[slice, ...]) -> None:
        """Fill a plain tensor with one region."""
        if set(self.casts) <= {self.origin.dtype, local.dtype}:
            shards.read_into(local, self.origin, index)
            return
        part = torch.empty(local.shape, dtype=self.origin.dtype, device="cpu")
        shards.read_into(part, self.origin, index)
        for dtype in self.casts:
            part = part.to(dtype)
        local.copy_(part)


def direct_read(operand: Operand) -> DirectRead | None:
    """The `DirectRead` that gives just this operand, if its last step is one."""
    step, meta = operand.writer, operand.meta
    if step is None or not isinstance(step.function, DirectRead):
        return None
    filled = step.args[0].meta
    if filled.dtype != meta.dtype or _geometry(filled) != _geometry(meta):
        return None
    return DirectRead(step.function.origin, (*step.function.casts, meta.dtype))
