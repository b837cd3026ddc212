"""How one optimizer's step is taken across ranks, and what a checkpoint must hold of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fabric._core.tensors import tree

Homes = dict[Tensor, tuple[nn.Module, str]]
"""For each parameter that is in a module, that module and its name there."""
GroupNames = list[list[str | None]]
"""The names of the parameters of each of an optimizer's groups. One that is in no module has None."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The optimizer's parameters, in the order of its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """The optimizer's state by parameter. A wrapper around another optimizer may have none."""
    return getattr(optimizer, "state", {})


def optimizers_in(value: Any) -> list[Optimizer]:
    """`value` if it is an optimizer, and the optimizers that it holds in attributes, at any depth of wrapping."""
    found: list[Any] = [value]
    for holder in found:
        for attribute in getattr(holder, "__dict__", {}).values():
            items = [attribute]
            if isinstance(attribute, dict | list | tuple):
                items = [item for _, item in tree.children(attribute) or ()]
            for item in items:
                if isinstance(item, Optimizer) and not any(item is known for known in found):
                    found.append(item)
    return [item for item in found if isinstance(item, Optimizer)]


class OptimizerStep:
    """The base case: every rank steps all the parameters."""

    may_skip_on_device = True
    """Whether a step can be run without the host knowing if an overflow makes the optimizer's kernels do nothing."""
    needs_all_ranks = False
    """Whether the step communicates, so that no rank can take one alone."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.modules: list[nn.Module] = []
        """The set-up modules whose parameters it trains."""
        self.homes: Homes = {}
        """Where its parameters are among the set-up modules."""
        self.names: GroupNames | None = None
        """The names on which the ranks have last agreed. See `parameter_order`."""

    def on_parameters_matched(self, were_reordered: bool) -> None:
        """Called on all ranks once they agree on the parameters. `were_reordered` is true if any had to sort them."""

    def on_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """What a call of `optimizer.state_dict()` returns, given the result of the optimizer's own method."""
        return state_dict

    def check_is_whole(self, state_dict: Any) -> None:
        """Raise if a state dict that is about to be loaded is recognisably another rank's shard."""

    def owns(self, parameter: Tensor) -> bool:
        """Whether this rank keeps the parameter's optimizer state."""
        return True

    def updating(self) -> AbstractContextManager[Any]:
        """A context in which the optimizer reads final gradients and changes parameters. No closure runs in it."""
        return nullcontext()

    def with_local_tensors(self) -> AbstractContextManager[Any]:
        """The innermost context of an update, in which the optimizer may be given plain tensors for sharded ones."""
        return nullcontext()

    def running_own_code(self) -> AbstractContextManager[Any]:
        """The context of the optimizer's code outside `updating`: `zero_grad`, other methods, a step with a closure."""
        return nullcontext()

    def step(self, call_step: Callable[[], Any]) -> Any:
        """Take one step, by way of `call_step`."""
        return call_step()

    def after_update_outside_step(self, method: str, used_gradients: bool) -> None:
        """Called once a method of the optimizer other than `step` has changed parameters."""

    def extra_state(self) -> tuple[Any, Any]:
        """What else an exact resume needs: a part that all ranks have in common, and this rank's own."""
        return None, None

    def load_extra_state(self, common: Any, own: Any) -> None:
        """The reverse of `extra_state`. Either part is None if the checkpoint has none that fits this job."""
