"""Checking that, outside attention, a model treats each position by itself.

Only then can a rank compute a part of the sequence alone. Such a model does not care where an input lies, or what lies
beside it: if its inputs are reordered, so are its results. So it is run on the real arguments and on reordered ones,
with each attention call returning its values unmixed. The queries, keys and values are compared, and so is the output.

These forwards have the shapes of the real one, and compute no gradients and no attention. So they fit wherever that
fits, suit a model that is written for one length, and round as one another do.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fabric._comm.communicator import Communicator
from fabric._core.config.optional import is_instance, is_transformers_model
from fabric._core.process import seeds
from fabric._core.tensors import shards, torch_private, tree
from fabric._parallel.randomness.generators import Generators
from fabric.errors import UsageError

_POSITIONS_COMPARED = 32
_MODULE_INTERNALS = set(vars(nn.Module()))
_OUTPUT = "its output"
NO_ATTENTION = (
    "This forward is split by fabric.context_parallel(), but never called scaled_dot_product_attention, the one place "
    "where the ranks see each other's positions. Use that function (in transformers, attn_implementation='sdpa'), or "
    "run this model outside the block."
)

SequenceDim = Callable[[Tensor], int | None]
"""Gives the dimension along which an argument of the model holds positions, if it has one."""


@dataclass
class _Record:
    """What one forward has computed, at a few positions."""

    positions: Tensor
    values: dict[str, list[Tensor]]
    """By place in the model, in order. An output has a tensor for each dimension that may be its sequence."""
    scalars: list[Tensor]
    tolerance: float = 1e-4


class PositionCheck:
    """The check of one call of a model. All ranks of the job run it together, since their forwards communicate."""

    def __init__(self, model: nn.Module, arguments: Any, length: int, comm: Communicator) -> None:
        """`arguments` are the call's `(args, kwargs)`, and `length` is how many positions a rank has."""
        self._model, self._arguments, self._length, self._comm = model, arguments, length, comm
        count = min(length, _POSITIONS_COMPARED)
        self._compared = torch.arange(count, device=comm.device) * (length - 1) // max(count - 1, 1)
        self._reversed = torch.arange(length - 1, -1, -1, device=comm.device)
        # Leaving out half of the inputs also shows a mean or a norm over the sequence, which any order has in common.
        self._order = self._reversed // 2
        self._record = _Record(self._compared, {}, [])

    def run(self, guesses: list[SequenceDim], generators: Generators) -> None:
        """Raise unless the model passes under one of these guesses at which of its arguments hold positions."""
        with _without_trace(generators):
            expected = self._forward(lambda _: None, self._order, self._order[self._compared])
            if not self._on_any_rank(any(place != _OUTPUT for place in expected.values)):
                if any(map(is_transformers_model, self._model.modules())):  # whose own would fail on a whole mask
                    raise UsageError(NO_ATTENTION)
                return  # it has no attention to split, for which the real forward is refused
            places = []
            repeated = None
            for guess in guesses:
                found = self._forward(guess, self._order, self._compared)
                if self._on_any_rank(expected.scalars):  # a loss is the same only if no input is left out
                    found.scalars = self._forward(guess, self._reversed, self._compared).scalars
                if repeated is None and self._on_any_rank(_first_difference(expected, found, expected)):
                    repeated = self._forward(lambda _: None, self._order, expected.positions)
                places.append(self._on_any_rank(_first_difference(expected, found, repeated or expected)))
                if not places[-1]:
                    return
        raise UsageError(
            "This model mixes positions outside attention, or numbers them itself, so a rank cannot "
            f"compute its part of the sequence alone: with the inputs in another order, {places[0]} changed. Pass the "
            "positions to forward, and split them with the tokens, in place of arange(length) or table[:length]. For a "
            "convolution, recurrence, shift, pooling or norm along the sequence, use `shard` or `tensor` in place of "
            "`context`."
        )

    def _on_any_rank(self, value: Any) -> Any:
        """The first true value among the ranks', or None."""
        with self._comm.call("context_parallel"):
            everyone = self._comm.all_gather_object(value if isinstance(value, str) else bool(value))
        return next(filter(None, everyone), None)

    def _forward(self, sequence_dim: SequenceDim, order: Tensor, positions: Tensor) -> _Record:
        def reorder(tensor: Tensor) -> Tensor:
            dim = sequence_dim(tensor)
            return tensor.clone() if dim is None else tensor.index_select(dim, order.to(tensor.device))

        record = self._record = _Record(positions, {}, [])
        args, kwargs = _copy_of(self._arguments, reorder)
        with _on_copied_state(self._model):
            output = self._model(*args, **kwargs)
        tensors = [leaf for _, leaf in tree.leaves(output) if isinstance(leaf, Tensor)]
        tensors = [tensor for tensor in tensors if not shards.is_sharded(tensor)]
        record.scalars = [tensor.reshape(1, 1) for tensor in tensors if tensor.numel() == 1]
        # Smaller outputs may be statistics, or the result of a head that the loop does not use, like BERT's pooler.
        largest = max(tensors, key=Tensor.numel, default=None)
        if largest is not None and largest.dim() > 1 and largest.numel() > 1:
            candidates = list(self._sequence_views(largest))
            if candidates or not record.scalars:
                record.values[_OUTPUT] = candidates or [largest]
        return record

    def _sequence_views(self, output: Tensor) -> Iterator[Tensor]:
        """The output at the recorded positions, for each way in which it may hold the sequence."""
        length, positions = self._length, self._record.positions.to(output.device)
        for dim, size in enumerate(output.shape):
            if size == length:
                view = output.index_select(dim, positions)
                yield view.unsqueeze(-1) if dim == output.dim() - 1 else view
        if len(output) > length and len(output) % length == 0:  # flattened, as for a loss
            yield output.unflatten(0, (-1, length))[:, positions]
            yield output.unflatten(0, (length, -1))[positions]

    def attention(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any) -> Tensor:
        """Takes the place of `scaled_dot_product_attention`."""
        record = self._record
        call = 1 + sum(place.startswith("the queries") for place in record.values)
        for name, tensor in (("queries", query), ("keys", key), ("values", value)):
            all_heads = tensor[:, :, record.positions].movedim(2, 1).flatten(2)
            record.values[f"the {name} of attention call {call}"] = [all_heads]
        if attn_mask is not None and attn_mask.shape[-2:] == (1, self._length):
            record.values[f"the mask of attention call {call}"] = [attn_mask[..., record.positions, None]]
        device = query.device.type
        is_cast = torch.is_autocast_enabled(device) and value.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else value.dtype
        # Kernels on a GPU may compute fp32 products with the mantissa of fp16.
        coarsest = torch.float16 if dtype == torch.float32 and device != "cpu" else dtype
        record.tolerance = max(record.tolerance, 2 * torch.finfo(coarsest).eps)
        return value.to(dtype).repeat_interleave(query.shape[1] // value.shape[1], 1)


def guesses_at_sequence_dim(parts: list[Tensor], dim: int) -> list[SequenceDim]:
    """Ways to find the positions in a forward's arguments, given the tensors that were split along `dim`.

    The loop may have computed the arguments from those, so only their shapes tell. The first guess is right unless
    another size, such as that of the batch, happens to be the length of a part.
    """
    length = parts[0].shape[dim]

    def kind(tensor: Tensor) -> tuple[torch.Size, bool]:
        return tensor.shape, tensor.is_floating_point()

    def at_dim_or_last(tensor: Tensor) -> int | None:
        dims = [number for number, size in enumerate(tensor.shape) if size == length]
        return dim if (dim if dim >= 0 else dim + tensor.dim()) in dims else max(dims, default=None)

    def shaped_like_a_part(tensor: Tensor) -> int | None:
        return dim if kind(tensor) in map(kind, parts) else None

    return [at_dim_or_last, shaped_like_a_part]


def _first_difference(expected: _Record, found: _Record, repeated: _Record) -> str | None:
    """The first place at which `found` differs by more than rounding, or the model's own random numbers, explain.

    `repeated` is the same forward as `expected`. A rounding error can send a token to another expert. So a few tokens
    may differ at any place, and what has differed so far may grow from one place to the next.
    """
    earlier = 0.0
    pairs = [
        (place, ours, found.values.get(place, []), repeated.values.get(place, []))
        for place, ours in expected.values.items()
    ]
    scalars = zip(expected.scalars, found.scalars, repeated.scalars, strict=False)
    pairs += [("its loss", [ours], [theirs], [again]) for ours, theirs, again in scalars]
    for place, ours, theirs, again in pairs:
        errors = [_row_errors(*pair) for pair in zip(ours, theirs, strict=False)]
        if not errors:
            continue
        noise = max((float(_row_errors(*pair).max()) for pair in zip(ours, again, strict=False)), default=0.0)
        best = min(errors, key=_of_most_rows)
        if _of_most_rows(best) > expected.tolerance + 4 * max(earlier, noise):
            return place
        earlier = max(earlier, noise, float(best.max()))
    return None


def _row_errors(expected: Tensor, found: Tensor) -> Tensor:
    """The relative difference of each vector along the last dimension."""
    if expected.shape != found.shape or not expected.numel():
        return torch.zeros(1, device="cpu")  # its shape follows the data, like that of the logits of labelled tokens
    expected, found = (tensor.cpu().float().nan_to_num(0, 1e9, -1e9).clamp(-1e9, 1e9) for tensor in (expected, found))
    size = torch.maximum(expected.norm(dim=-1), found.norm(dim=-1))
    return ((expected - found).norm(dim=-1) / size.clamp(min=1e-20)).flatten()


def _of_most_rows(errors: Tensor) -> float:
    """The error that nine rows in ten stay within."""
    return float(errors.kthvalue(math.ceil(0.9 * len(errors))).values)


def _copy_of(node: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Arguments that a forward may write into, with each tensor changed."""
    if isinstance(node, Tensor):
        return change(node)
    if (items := tree.children(node)) is not None:
        return tree.rebuild(node, [(key, _copy_of(value, change)) for key, value in items])
    if is_instance(node, "transformers.cache_utils", "Cache"):
        return copy.deepcopy(node)
    tensors = {name: value for name, value in getattr(node, "__dict__", {}).items() if isinstance(value, Tensor)}
    if not tensors or isinstance(node, nn.Module | type):
        return node
    duplicate = copy.copy(node)  # a batch in a class of the user's own
    vars(duplicate).update(_copy_of(tensors, change))
    return duplicate


@contextmanager
def _without_trace(generators: Generators) -> Iterator[None]:
    on_host, torchs = seeds.host_state(), generators.get()
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real forward gives those that apply to it
            yield
    finally:
        seeds.set_host_state(on_host)
        generators.set(torchs)
        torch.clear_autocast_cache()  # the real forward would get these casts of the weights, which have no gradient


@contextmanager
def _on_copied_state(model: nn.Module) -> Iterator[None]:
    """The model is in eval mode, and whatever it does to its buffers, attributes, lists and dicts is undone."""
    attributes = [vars(module) for module in model.modules()]
    buffers = [torch_private.buffer_slots(module) for module in model.modules()]
    saved = [(slots, dict(slots)) for slots in (*attributes, *buffers)]
    try:
        for slots in (*attributes, *buffers):
            for name, value in slots.items():
                if isinstance(value, Tensor):
                    slots[name] = value.clone()
                elif type(value) in (list, dict) and name not in _MODULE_INTERNALS and not name.startswith("__"):
                    slots[name] = value.copy()
        for slots in attributes:
            slots["training"] = False
        yield
    finally:
        for slots, contents in saved:
            slots.clear()
            slots.update(contents)
