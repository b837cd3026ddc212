"""Context parallelism: each rank of a group computes one stretch of every sequence, and the model is not edited.

Inside `fabric.context_parallel`, a `TorchFunctionMode` sends each call of `scaled_dot_product_attention` to
`SplitAttention`. All other layers must treat each position by itself, which a `PositionCheck` tests before a model's
first split forward.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from fabric._core.config.optional import is_transformers_model
from fabric._core.tensors import shards, torch_private, tree
from fabric._parallel.arguments import arguments_by_name
from fabric._parallel.context import transformers_masks
from fabric._parallel.context.attention import SplitAttention
from fabric._parallel.context.position_check import NO_ATTENTION, PositionCheck, guesses_at_sequence_dim
from fabric._parallel.mesh import Mesh
from fabric._parallel.randomness.generators import Generators
from fabric.errors import ConfigError, UsageError

T = TypeVar("T")

_DIFFERENTIATES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_BLOCKS_CHECKED_AFTER_ZEROS = (1, 2, 4, 16, 64, 256)


@dataclass
class _Checks:
    """When one model is checked."""

    blocks: int = 0
    """In how many `context_parallel` blocks it has run."""
    last_block: int = 0
    has_passed: bool = False
    began_with_zeros: bool = False
    """Whether a weight was all zeros at first. What such a table or convolution does shows only once it has trained."""


class ContextParallel(TorchFunctionMode):
    """The context group of this rank."""

    def __init__(self, mesh: Mesh, generators: Generators) -> None:
        super().__init__()
        self._comm, self._job_comm, self._generators = mesh.comm_along(["context"]), mesh.comm, generators
        self._loss_index = mesh.loss_index_of(mesh.comm.rank)
        self._attention = SplitAttention(self._comm, mesh.comm)
        self.is_open = False
        self._exchanges_before_block = 0
        self._exchanges_before_forward: list[int] = []
        """A stack with an entry for each set-up model that is inside its forward."""
        self._blocks_opened = 0
        self._dim = 0
        self._parts: list[Tensor] = []
        """The tensors that the open block has given."""
        self._check: PositionCheck | None = None
        """The check whose forwards are running."""

    @contextmanager
    def split(self, data: T, dim: int) -> Iterator[T]:
        """See `Fabric.context_parallel`."""
        if self.is_open:
            raise UsageError("fabric.context_parallel() is open already. Split all the tensors in one call.")
        length = self._length(data, dim)
        with self._comm.call("context_parallel"):
            self._comm.check_same(length, lambda: [f"has sequences of length {length}"], _SAME_BATCH)
        part = self._attention.part_length = length // self._comm.size
        own = tree.map_tensors(lambda tensor: tensor.narrow(dim, self._comm.rank * part, part).contiguous(), data)
        self.is_open, self._exchanges_before_block = True, self._attention.exchanges
        self._dim, self._parts = dim, [leaf for _, leaf in tree.leaves(own) if isinstance(leaf, Tensor)]
        self._blocks_opened += 1
        fork = self._generators.fork(self._loss_index)  # or dropout would repeat along the sequence
        try:
            with self:
                yield own
        finally:
            self._generators.join(fork)
            self.is_open, self._parts = False, []
            self._exchanges_before_forward.clear()

    def _length(self, data: Any, dim: int) -> int:
        lengths = {}
        for path, leaf in tree.leaves(data):
            if not isinstance(leaf, Tensor):
                continue
            if not -leaf.dim() <= dim < leaf.dim():
                raise ConfigError(
                    f"{tree.show_path(path)} has shape {list(leaf.shape)}, and so no dimension {dim} to split. "
                    "Give context_parallel only the tensors that run along the sequence."
                )
            lengths[tree.show_path(path)] = leaf.shape[dim]
        if len(set(lengths.values())) != 1:
            raise ConfigError(f"context_parallel needs tensors of one length in dimension {dim}, but got {lengths}.")
        (length,) = set(lengths.values())
        if length % self._comm.size or not length:
            raise ConfigError(
                f"context={self._comm.size} does not divide the sequence length {length}. "
                f"Pad the batch to a multiple of {self._comm.size}, with labels that the loss ignores."
            )
        return length

    # torch's functions

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return (self._attention if self._check is None else self._unmixed_attention)(*args, **kwargs)
        if func is F.dropout and self._check is not None:
            return args[0]
        if func is F.multi_head_attention_forward:
            raise UsageError(
                "nn.MultiheadAttention hides its attention call, so context parallelism cannot split it. "
                "Write the layer with scaled_dot_product_attention."
            )
        if torch.compiler.is_compiling():
            torch_private.run_eagerly_if_it_takes_code(func)  # the compiler would trace that code without this mode
            return func(*args, **kwargs)
        if func in _DIFFERENTIATES and not kwargs.get("materialize_grads"):
            return self._differentiate(func, args, kwargs)
        return func(*args, **kwargs)

    def _unmixed_attention(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self._check is not None
        self._attention.check(query, key)
        return self._check.attention(query, key, *args, **kwargs)

    def _differentiate(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a backward pass with this mode open, which an activation checkpoint needs when it recomputes.

        torch closes a mode while it handles a call. Given graph edges in place of tensors, it does not come back here.
        """
        if self._attention.exchanges == self._exchanges_before_block:
            raise UsageError(NO_ATTENTION)
        options = dict(kwargs)
        if func is Tensor.backward:
            func, options["grad_tensors"] = torch.autograd.backward, options.pop("gradient")
        if options.get("inputs") is not None:
            options["inputs"] = _edges(options["inputs"])
        edges = map(_edges, args)
        with self:
            return func(*edges, **options)

    # The model's forward

    def add_hooks(self, model: nn.Module) -> None:
        """Have the model's split forwards checked."""
        model.register_forward_pre_hook(partial(self._check_positions, _Checks()), prepend=True, with_kwargs=True)
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward, always_call=True)
        for module in dict.fromkeys([*_outermost_with(model, "labels"), *_outermost_with(model, "position_ids")]):
            module.register_forward_pre_hook(self._check_arguments, with_kwargs=True)
        for module in model.modules():
            if is_transformers_model(module) and module.base_model is module:
                module.register_forward_pre_hook(self._before_transformers_forward, with_kwargs=True)
            if transformers_masks.pools_sequence(module):
                for child in module.children():  # peft calls the model's own forward without its hooks
                    if not is_transformers_model(child):
                        child.register_forward_pre_hook(self._refuse_pooling)

    def _refuse_pooling(self, head: nn.Module, args: Any) -> None:
        if self.is_open:
            raise UsageError(
                "This model classifies a whole sequence, of which fabric.context_parallel() gives a rank only a part. "
                "Use `shard` or `tensor` in place of `context`."
            )

    @torch.compiler.disable
    def _check_positions(self, checks: _Checks, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        is_outermost = self.is_open and self._check is None and not self._exchanges_before_forward
        if not is_outermost or torch_private.is_inside_backward():
            return
        if checks.has_passed and checks.last_block == self._blocks_opened:
            return
        checks.blocks, checks.last_block = checks.blocks + 1, self._blocks_opened
        if not checks.has_passed:
            checks.began_with_zeros = self._job_comm.any("context_parallel", _has_zero_weight(model))
        elif not (checks.began_with_zeros and checks.blocks in _BLOCKS_CHECKED_AFTER_ZEROS):
            return
        self._check = PositionCheck(model, (args, kwargs), self._attention.part_length, self._job_comm)
        try:
            self._check.run(guesses_at_sequence_dim(self._parts, self._dim), self._generators)
        finally:
            self._check = None
        checks.has_passed = True

    @torch.compiler.disable
    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if self.is_open and self._check is None:
            self._exchanges_before_forward.append(self._attention.exchanges)

    @torch.compiler.disable
    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        if not self._exchanges_before_forward:
            return
        before = self._exchanges_before_forward.pop()
        if output is None or self._exchanges_before_forward:  # it has raised an error, or is a part of another model
            return
        if self._attention.exchanges == before:
            raise UsageError(NO_ATTENTION)
        for _, leaf in tree.leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(self._require_open)

    def _require_open(self, gradient: Tensor) -> None:
        if not self.is_open:
            raise UsageError("This forward was split, so call fabric.backward() inside fabric.context_parallel() too.")

    @torch.compiler.disable
    def _check_arguments(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self.is_open:
            return
        given, kind = arguments_by_name(module, args, kwargs), type(module).__name__
        if given.get("labels") is not None and given.get("shift_labels") is None:
            raise UsageError(
                f"{kind} was given `labels`, which it would shift within this rank's part of the sequence. Shift them "
                "before fabric.context_parallel(), and compute the loss from the logits yourself."
            )
        if given.get("position_ids") is None and _takes(module, "position_ids"):
            raise UsageError(
                f"{kind} takes `position_ids` and was given none, so every rank would number its part of the sequence "
                "from 0. Make the positions of the whole sequence, and split them with the tokens."
            )

    def _before_transformers_forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_open:
            return None
        self._check_arguments(module, args, kwargs)  # peft calls the outer model's forward without its hooks
        length = self._attention.part_length * self._comm.size
        if self._check is not None:
            return transformers_masks.without_mask(module, args, kwargs, self._comm.device, length)
        is_compiled = torch.compiler.is_compiling()
        return transformers_masks.with_whole_mask(module, args, kwargs, self._comm, length, is_compiled)


_SAME_BATCH = "The ranks of a context group need the same batch. Set the loader up, or split data by fabric.data_rank."


def _edges(tensors: Any) -> list[Any]:
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    return [get_gradient_edge(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors]


def _has_zero_weight(model: nn.Module) -> bool:
    weights = [shards.to_local(weight) for weight in model.parameters() if weight.requires_grad and weight.dim() > 1]
    return any(weight.numel() and not weight.any() for weight in weights)


def _takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(module).forward).parameters


def _outermost_with(module: nn.Module, argument: str) -> Iterator[nn.Module]:
    """The modules whose forward has an argument of this name, without those that lie inside one."""
    if _takes(module, argument):
        yield module
        return
    for child in module.children():
        yield from _outermost_with(child, argument)
