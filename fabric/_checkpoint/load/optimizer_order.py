"""Sorting an optimizer's groups as they were at the save, so that each parameter gets its own state in any order.

Without recorded names, or where they cannot be compared, state goes by position, as in torch.
"""

from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from fabric._checkpoint.load.restorer import Restorer
from fabric._checkpoint.load.staging import Source
from fabric._checkpoint.state import records
from fabric._checkpoint.state.capture import optimizer_name
from fabric._core.tensors import tree
from fabric._parallel.optimizers import parameter_order
from fabric._parallel.optimizers.step import GroupNames, parameters_of


class OrderRestorer(Restorer):
    """The order of the parameters of the optimizer at `path` in `state`."""

    is_undoable = True

    def __init__(self, source: Source, optimizer: Optimizer, path: tree.Path, state: Any) -> None:
        self._source, self._path, self._state = source, path, state
        self.optimizer = optimizer
        self._before = parameters_of(optimizer)
        self.parameters: list[Tensor] = self._before
        """After `check`, the parameters in the order in which the checkpoint numbers them."""

    @override
    def check(self) -> None:
        there = getattr(self._source.saved, records.PARAMETER_NAMES, {}).get(optimizer_name(self._path))
        if there is not None and self._needs_sorting(there, here := records.group_names(self.optimizer, self._state)):
            self.parameters = parameter_order.in_order_of(there, here, self.optimizer)

    def _needs_sorting(self, there: GroupNames, here: GroupNames) -> bool:
        """Raises if the saved state belongs to other parameters."""
        source, path = self._source, self._path
        if there == here or sum(map(len, there)) != sum(map(len, here)):  # the optimizer's own load reports the latter
            return False
        difference = parameter_order.difference(there, here, "there", "here")
        if set(chain(*there)) == set(chain(*here)):
            if problem := difference or parameter_order.obstacle(self.optimizer, here):
                raise source.mismatch(path, f"does not match: {problem}. {parameter_order.ADVICE.removesuffix('.')}")
            return True
        if source.strict and not all(map(_may_be_the_same, chain(*there), chain(*here))):
            raise source.mismatch(
                path, f"is the state of other parameters: {difference}. If they were only renamed, pass strict=False"
            )
        return False

    @override
    def apply(self) -> None:
        if self.parameters is not self._before:
            parameter_order.arrange(self.optimizer, self.parameters)

    @override
    def undo(self) -> None:
        if self.parameters is not self._before:
            parameter_order.arrange(self.optimizer, self._before)


def _may_be_the_same(first: str | None, second: str | None) -> bool:
    """One run may have seen a parameter from a parent module, or from none."""
    return first is None or second is None or f".{first}".endswith(f".{second}") or second.endswith(f".{first}")
