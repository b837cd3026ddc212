"""Checking a value of the device once it has reached the host, so that no step waits for the device."""

from collections.abc import Callable

from torch import Tensor

from fabric._core.process import exit_hooks
from fabric.strategies import Strategy

_PendingValue = Callable[[bool], Tensor | None]


class LateChecks:
    """The checks of one Fabric that are still to be made, in their order."""

    def __init__(self, strategy: Strategy) -> None:
        self._accelerator = strategy.accelerator
        self._pending: list[tuple[_PendingValue, Callable[[Tensor], None]]] = []
        if strategy.root_device.type != "cpu":
            # After a failure, a value may be queued behind a collective that never ends.
            exit_hooks.at_end(lambda: self.check(wait=not exit_hooks.has_failed()))

    def add(self, value: Tensor, require: Callable[[Tensor], None]) -> None:
        """Call `require(value)`, which may raise: now if the value is on the host, and otherwise at a later call."""
        self._pending.append((self._accelerator.to_host_async(value), require))
        self.check(wait=False)

    def check(self, wait: bool) -> None:
        """Check the values that have arrived or, with `wait`, all of them."""
        while self._pending and (value := self._pending[0][0](wait)) is not None:
            _, require = self._pending.pop(0)
            following, self._pending = self._pending, []  # after an error, those that follow have the same cause
            require(value)
            self._pending = following
