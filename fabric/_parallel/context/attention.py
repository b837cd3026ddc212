"""Attention over a sequence that is split among ranks, by all-to-all (Jacobs et al. 2023, "DeepSpeed Ulysses").

Outside attention, a rank has all heads for its own part of the sequence. One all-to-all turns that into its share of
the heads for the whole sequence, on which `scaled_dot_product_attention` runs unchanged. Another turns the result back.
"""

import math
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fabric._comm.communicator import Communicator
from fabric._comm.group_collectives import GroupCollectives
from fabric._core.tensors import shards
from fabric.errors import UsageError

_HEADS, _SEQUENCE = 1, 2
_ATEN_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default

# An operator's arguments cannot be objects, so it finds its process group by name.
_groups: dict[str, GroupCollectives] = {}
_exchanges: Counter[str] = Counter()


def in_place_of_a_mask(is_causal: bool, device: torch.device) -> Tensor:
    """An empty mask, which a model passes on, and which `SplitAttention` takes for no mask or for `is_causal=True`.

    Flash attention takes no real one. Its meaning is in its shape, which is all that compiled code can test.
    """
    return torch.empty(1, 1, 1 if is_causal else 0, 0, dtype=torch.bool, device=device)


class SplitAttention:
    """`scaled_dot_product_attention` for the ranks of one context group."""

    def __init__(self, comm: Communicator, job: Communicator) -> None:
        assert comm.process_group is not None
        self._name, self._rank, self._ranks = comm.process_group.group_name, comm.rank, comm.size
        _groups[self._name] = GroupCollectives(job, comm.process_group)
        self.part_length = 0
        """How many positions a rank has of the sequences that are now split."""

    @property
    def exchanges(self) -> int:
        """A number that grows with each call, in compiled code too."""
        return _exchanges[self._name]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        self.check(query, key)
        if attn_mask is not None and attn_mask.shape[-1:] == (0,):  # from `in_place_of_a_mask`
            kwargs = kwargs | {"is_causal": attn_mask.shape[-2] == 1}
            attn_mask = None
        elif attn_mask is not None:
            attn_mask = self._whole_mask(attn_mask)
        if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(query.device.type)  # autocast would cast them only after they were sent
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        query, key, value = self._to_own_heads(query), self._to_own_heads(key), self._to_own_heads(value)
        # A compiled graph may run with the mode still open, which would split a call of torch's function again.
        attention = _ATEN_ATTENTION if torch.compiler.is_compiling() else F.scaled_dot_product_attention
        output = attention(query, key, value, attn_mask, *args, **kwargs)
        return _all_to_all(output, _SEQUENCE, _HEADS, self._ranks, self._name)

    def check(self, query: Tensor, key: Tensor) -> None:
        """Raise unless attention with these can be split."""
        if shards.is_sharded(query):
            raise UsageError("Context parallelism needs attention on plain tensors. Use use_local_output=True.")
        if query.dim() != 4 or query.shape[_SEQUENCE] != self.part_length or key.shape[_SEQUENCE] != self.part_length:
            raise UsageError(
                f"Attention got queries of shape {list(query.shape)} and keys of shape {list(key.shape)}, but context "
                f"parallelism needs (batch, heads, {self.part_length}, features) for both. Cross-attention, added "
                "tokens and generation with a cache cannot be split: run them outside fabric.context_parallel()."
            )
        if query.shape[_HEADS] % self._ranks:
            raise UsageError(
                f"context={self._ranks} does not divide the {query.shape[_HEADS]} attention head(s) that a rank has. "
                "Choose `context` and `tensor` so that their product divides the number of heads."
            )

    def _to_own_heads(self, tensor: Tensor) -> Tensor:
        # With grouped queries there may be too few key-value heads to go round. Several ranks then need the same one.
        copies = self._ranks // math.gcd(tensor.shape[_HEADS], self._ranks)
        if copies > 1:
            tensor = tensor.repeat_interleave(copies, _HEADS)
        return _all_to_all(tensor, _HEADS, _SEQUENCE, self._ranks, self._name)

    def _whole_mask(self, mask: Tensor) -> Tensor:
        """The mask for the whole sequence and this rank's heads. A dimension of size 1 is broadcast as usual."""
        mask = mask[(None,) * (4 - mask.dim())]
        part, length = self.part_length, self.part_length * self._ranks
        split_dims = [dim for dim in (2, 3) if mask.shape[dim] not in (1, length)]
        if len(split_dims) > 1 or any(mask.shape[dim] != part for dim in split_dims):
            raise UsageError(
                f"Attention got a mask of shape {list(mask.shape)}, which says nothing of the other ranks' positions. "
                f"Use is_causal=True, or a mask for the whole sequence, {length} by {length}, that you do not split."
            )
        if mask.shape[_HEADS] == 1:
            if not split_dims:
                return mask
            mask = mask.expand(-1, self._ranks, -1, -1)  # a copy for each rank
        if split_dims:
            return _all_to_all(mask, _HEADS, split_dims[0], self._ranks, self._name)
        return mask.chunk(self._ranks, _HEADS)[self._rank]


# The tag keeps it out of CUDA graphs, whose replay would not count the exchange.
@torch.library.custom_op("fabric::all_to_all", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _all_to_all(tensor: Tensor, scatter_dim: int, gather_dim: int, ranks: int, group: str) -> Tensor:
    """Send each rank its part along `scatter_dim`, and concatenate what arrives along `gather_dim`."""
    _exchanges[group] += 1
    sent = tensor.unflatten(scatter_dim, (ranks, -1)).movedim(scatter_dim, 0).contiguous()
    received = torch.empty_like(sent)
    _groups[group].all_to_all(received, sent)
    del sent
    return received.movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1).contiguous()


@_all_to_all.register_fake
def _shape_after_all_to_all(tensor: Tensor, scatter_dim: int, gather_dim: int, ranks: int, group: str) -> Tensor:
    shape = list(tensor.shape)
    shape[scatter_dim] //= ranks
    shape[gather_dim] *= ranks
    return tensor.new_empty(shape)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _reverse_all_to_all(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    scatter_dim, gather_dim, ranks, group = ctx.arguments
    return _all_to_all(gradient, gather_dim, scatter_dim, ranks, group), None, None, None, None


_all_to_all.register_autograd(_reverse_all_to_all, setup_context=_save_arguments)
