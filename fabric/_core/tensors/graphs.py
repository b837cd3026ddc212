"""Looking into autograd's graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fabric._core.tensors import tree


def differentiable(data: Any) -> list[Any]:
    """The tensors in `data` that autograd has recorded an operation for."""
    if isinstance(data, Tensor):
        return [] if data.grad_fn is None else [data]
    return [leaf for _, leaf in tree.leaves(data) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def leaves(outputs: Any) -> Iterator[Tensor]:
    """The tensors that a backward pass from `outputs` would give a gradient. This walks the whole graph."""
    seen, stack = set(), [output.grad_fn for output in differentiable(outputs)]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        stack += [following for following, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
