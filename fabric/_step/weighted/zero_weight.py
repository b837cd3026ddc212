"""A loss of weight 0 gives a gradient of zeros, even if it is a mean over no items, and so NaN.

Multiplying it by 0 is not enough: the backward of `total / count` then divides 0 by 0. So the gradients of the scalar
operations that end the loss are set to 0, which costs no copy of a large tensor.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import torch_private


@contextmanager
def zero_gradients_without_weight(loss: Tensor, weight: Tensor) -> Iterator[None]:
    """A context around the backward pass of `loss`."""

    def hook(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(map(cleared, gradients))

    def cleared(gradient: Any) -> Any:
        if type(gradient) is not Tensor or gradient.dim() or gradient.device != weight.device:
            return gradient
        return torch.where(weight > 0, gradient, 0)

    with ExitStack() as hooks:
        if not (weight.is_cpu and weight > 0):  # on a device, looking would make the host wait
            for node in _scalar_operations(loss):
                hooks.enter_context(node.register_hook(hook))
        yield


def _scalar_operations(loss: Tensor) -> Iterator[Any]:
    """The nodes that lead to the loss by way of scalars alone."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen or not node.next_functions or not torch_private.has_scalar_output(node):
            continue
        seen.add(node)
        stack += [following for following, _ in node.next_functions]
        yield node
