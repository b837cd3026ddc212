"""The user's methods of a set-up module other than `forward`, such as `generate`.

All run in the chosen precision. A marked one is a forward in every respect, and a loss from unmarked ones is refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fabric._core.tensors import tree
from fabric._parallel.grad_sync import GradSync
from fabric.errors import UsageError


def wrap_method(wrapper: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """What `wrapper`, a `FabricModule`, has in place of a method of its original."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in wrapper._fabric_marked:
            forward = wrapper._fabric_record.wrap_forward(method, f"model.{name}")
            return wrapper._fabric_run_forward(forward, args, kwargs)
        try:
            return _run_unmarked(wrapper, name, method, args, kwargs)
        except RuntimeError as error:
            if explanation := wrapper._fabric_grad_sync.explain(error):
                raise UsageError(explanation) from error
            raise

    return call


def _run_unmarked(wrapper: Any, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a method that is not expected to train."""
    grad_sync, precision = wrapper._fabric_grad_sync, wrapper._fabric_precision
    computes = any(isinstance(leaf, Tensor) for _, leaf in tree.leaves((args, kwargs)))
    if computes:
        method = wrapper._fabric_record.with_own_numbers(grad_sync.wrap_method(method, f"model.{name}"))
    if precision.mixed:  # the method may just store what it is given, and autocast needs no cast inputs
        with precision.forward_context():
            output = method(*args, **kwargs)
    else:
        output = wrapper._fabric_run_with_cast_inputs(method, args, kwargs)
    if wrapper._fabric_converts_output:
        output = precision.convert_method_output(output)
    if grad_sync.needs_init and computes:
        from fabric._setup.materialize import check_initialized

        check_initialized(wrapper.module)
    if grad_sync.is_distributed and torch.is_grad_enabled():
        _refuse_training(output, grad_sync, name)
    return wrapper if output is wrapper.module else output


def _refuse_training(output: Any, grad_sync: GradSync, name: str) -> None:
    """Raise in a backward pass that comes through an unmarked method alone."""

    def refuse(gradient: Tensor) -> None:
        if not grad_sync.has_run_forward:  # beside a forward, as a penalty term is, it gets reduced with the rest
            raise UsageError(
                f"The loss comes from model.{name}(), which does not synchronise gradients. "
                f"Call model.mark_forward_method({name!r}) after set-up."
            )

    for _, leaf in tree.leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(refuse)
