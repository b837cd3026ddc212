"""`gather`: bringing every rank's value to all ranks, with its gradients. merge.py then joins the values.

The ranks first exchange an outline of their values, which is everything but the tensors' contents. From the outlines
all of them work out the same collectives, in forward and in backward, whatever their own part is.
"""

import pickle
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric._comm.collectives.checks import checked_exchange
from fabric._comm.collectives.gradients import AllGather, Collective
from fabric._comm.collectives.merge import merge
from fabric._comm.transports.base import Transport
from fabric._core.tensors import tree
from fabric._core.tensors.batch_share import BatchShare
from fabric._core.tensors.packing import TensorPickler, pack, unpack
from fabric._core.tensors.shards import full_tensor, is_sharded
from fabric.errors import ConfigError, MismatchError


class _Kind(NamedTuple):
    """Tensors of one kind travel in one collective."""

    dtype: torch.dtype
    requires_grad: bool


class _Outline(NamedTuple):
    """A rank's value, without the contents of its tensors."""

    skeleton: bytes
    tensors: list[tuple[torch.Size, _Kind]]
    has_only_repeats: bool


class Gatherer:
    """`Communicator.gather` for one set of ranks."""

    def __init__(self, transport: Transport, device: torch.device, batch_share: BatchShare) -> None:
        self._transport, self._device, self._batch_share = transport, device, batch_share
        self._trains_through_gather = False

    def gather(
        self, data: Any, pad_value: float | None, first_partners: Sequence[int], sum_gradient: Collective
    ) -> Any:
        """The merged values of the ranks that are their own `first_partners`."""
        if not (pad_value is None or isinstance(pad_value, Real)):
            raise ConfigError(f"pad_value={pad_value!r} is not valid. Give a number, such as the padding token's id.")
        if self._transport.size == 1:
            return merge([tree.map_tensors(lambda tensor: _prepared(tensor).to(self._device), data)], pad_value)

        skeleton, tensors = _pack(data)
        has_only_repeats = self._batch_share.is_from_repeats(data)
        own = _Outline(skeleton, [(tensor.shape, _kind(tensor)) for tensor in tensors], has_only_repeats)
        outlines = [pickle.loads(outline) for outline in checked_exchange(self._transport, payload=pickle.dumps(own))]
        _check_partners(outlines, first_partners)
        counted = {rank: outlines[rank] for rank in sorted(set(first_partners))}
        received = self._gather_tensors(tensors, counted, first_partners[self._transport.rank], sum_gradient)

        # A loss may look this rank's own rows up in the result. So where that loss counts for nothing, they stay.
        keeps_repeats = has_only_repeats and self._trains_through_gather and torch.is_grad_enabled()
        values = []
        for outline, theirs in zip(counted.values(), received, strict=True):
            value = unpack(outline.skeleton, theirs, self._device)
            values.append(_without_repeats(value) if outline.has_only_repeats and not keeps_repeats else value)
        return merge(values, pad_value)

    def _gather_tensors(
        self, tensors: list[Tensor], counted: dict[int, _Outline], own_row: int, sum_gradient: Collective
    ) -> list[list[Tensor]]:
        """The tensors of each rank that counts. They may differ in number, shape and dtype."""
        transport, device = self._transport, self._device
        received = {}  # by rank and kind: the flat tensors in order, and last the padding
        for kind in sorted({kind for outline in counted.values() for _, kind in outline.tensors}, key=str):
            self._trains_through_gather |= kind.requires_grad
            lengths = {
                rank: [shape.numel() for shape, its_kind in outline.tensors if its_kind == kind]
                for rank, outline in counted.items()
            }
            # All rows of an all-gather have one length, which is kept above zero.
            width = max(map(sum, lengths.values())) + 1
            is_sent = own_row == transport.rank or kind.requires_grad
            parts = [tensor.to(device).reshape(-1) for tensor in tensors if is_sent and _kind(tensor) == kind]
            # The padding also brings a rank that has no gradient of its own into the backward pass.
            length = width - sum(map(len, parts))
            padding = torch.zeros(length, dtype=kind.dtype, device=device, requires_grad=kind.requires_grad)
            rows = AllGather.apply(torch.cat([*parts, padding]), transport.all_gather, sum_gradient, own_row).unbind()
            for rank, its_lengths in lengths.items():
                received[rank, kind] = iter(rows[rank].split([*its_lengths, width - sum(its_lengths)]))

        by_rank = [
            [next(received[rank, kind]).view(shape) for shape, kind in counted[rank].tensors] for rank in counted
        ]
        # A tensor in a list reaches the user as it is, and autograd allows no in-place change of such a view.
        return [[tensor.clone() if tensor.requires_grad else tensor for tensor in theirs] for theirs in by_rank]


def _prepared(tensor: Tensor) -> Tensor:
    """The whole tensor, which requires grad only if a gradient is to reach it."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return full_tensor(tensor.detach())
    if is_sharded(tensor):
        return tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)  # or it would be pickled


def _pack(data: Any) -> tuple[bytes, list[Tensor]]:
    """`pack` of the prepared data. Preparing visits every object, which for many plain records is most of the work."""
    plain = TensorPickler(data)
    if not plain.tensors:
        return plain.skeleton, []
    return pack(tree.map_tensors(_prepared, data), detach=not torch.is_grad_enabled())


def _kind(tensor: Tensor) -> _Kind:
    return _Kind(tensor.dtype, tensor.requires_grad)


def _check_partners(outlines: list[_Outline], first_partners: Sequence[int]) -> None:
    """A rank gets the gradients of its first partner's tensors, which must therefore fit its own."""
    shapes = [[list(shape) for shape, kind in outline.tensors if kind.requires_grad] for outline in outlines]
    for rank, first in enumerate(first_partners):
        if shapes[rank] != shapes[first]:
            raise MismatchError(
                f"Ranks {first} and {rank} are tensor partners, which count once in gather, but their tensors that "
                f"require grad have the shapes {shapes[first]} and {shapes[rank]}. To gather from every process, pass "
                "group=torch.distributed.group.WORLD."
            )


def _without_repeats(value: Any) -> Any:
    """The value of a rank whose batch holds only repeats, without the rows that belong to that batch.

    Such a batch mostly has one sample. So a tensor is taken to belong to it if it has one row, or requires grad, and so
    is whatever has that length beside it. Anything else, such as a total or the results of earlier batches, stays.
    """
    lengths = {len(tensor) for tensor in _concatenated_tensors(value) if len(tensor) == 1 or tensor.requires_grad}

    def emptied(node: Any) -> Any:
        if isinstance(node, list) or (isinstance(node, Tensor) and node.dim()):
            return node[:0] if len(node) in lengths else node
        items = tree.children(node)
        return node if items is None else tree.rebuild(node, [(key, emptied(child)) for key, child in items])

    return emptied(value)


def _concatenated_tensors(node: Any) -> list[Tensor]:
    """The tensors that have rows, and lie outside any list."""
    if isinstance(node, Tensor):
        return [node] if node.dim() else []
    items = None if isinstance(node, list) else tree.children(node)
    return [tensor for _, child in items or () for tensor in _concatenated_tensors(child)]
