"""Letting DDP finish a backward pass that has not reached every parameter.

DDP waits for a gradient of each parameter. So when a pass ends, those that it has missed are given one of zeros. A flag
for each parameter travels in DDP's last bucket, and says whether any rank had a real one: where none had, `.grad` is
None again, as in one process. Only a rank that lacks a gradient reads the flags, so the others never wait for them.

torch's `find_unused_parameters` searches the graph in every step, makes one more all-reduce, and cannot see into a
reentrant checkpoint.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge


def make_flags(parameters: list[Tensor]) -> nn.Parameter:
    """A parameter for DDP to reduce, whose gradient is the flags. With the first one's dtype, it shares its bucket."""
    first = parameters[0]
    dtype = first.dtype if first.is_floating_point() else torch.float32
    return nn.Parameter(torch.ones(len(parameters), dtype=dtype, device=first.device))


class UnusedParameters:
    """Follows which of one DDP's parameters a backward pass reaches."""

    def __init__(self, module: nn.Module, parameters: list[Tensor], flags: nn.Parameter) -> None:
        self._parameters, self._flags = parameters, flags
        embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {layer.weight for layer in embeddings if layer.sparse}
        self._reached: set[int] = set()
        # DDP's hooks are on these nodes too. Unlike a tensor's hook, they also run for a gradient of None.
        self._edges = [get_gradient_edge(parameter) for parameter in parameters]
        self._handles = [
            edge.node.register_hook(partial(_note_reached, self._reached, index))
            for index, edge in enumerate(self._edges)
        ]

    def begin_pass(self) -> None:
        """Called whenever DDP's reducer is armed."""
        self._reached.clear()

    def finish_pass(self) -> list[Tensor]:
        """Have DDP reduce its remaining buckets. Returns the parameters that no rank has a gradient for."""
        parameters, flags = self._parameters, self._flags
        without_grad = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        has_grad = flags.detach().clone()
        for index in without_grad:
            has_grad[index].zero_()
        missed = sorted(set(range(len(parameters))) - self._reached) if len(self._reached) < len(parameters) else []
        flags.grad = None
        targets: Any = [*(self._edges[index] for index in missed), flags]
        torch.autograd.backward(targets, [*(self._zeros_like(parameters[index]) for index in missed), has_grad])
        if not without_grad:
            return []
        on_any_rank = flags.grad.tolist()  # type: ignore[attr-defined]
        return [parameters[index] for index in without_grad if not on_any_rank[index]]

    def _zeros_like(self, parameter: Tensor) -> Tensor:
        if parameter in self._sparse:
            return torch.zeros_like(parameter).to_sparse(1)
        return parameter.new_zeros(()).expand(parameter.shape)

    def close(self) -> None:
        """Remove the hooks."""
        for handle in self._handles:
            handle.remove()


def _note_reached(reached: set[int], index: int, *_: Any) -> None:
    reached.add(index)
