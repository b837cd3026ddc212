"""Lightning's base of the strategies that have several ranks."""

from typing import Any

from typing_extensions import override

from fabric.strategies.single_device import SingleDeviceStrategy
from fabric.strategies.strategy import Strategy


class _SeveralRanks(type):
    @override
    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is ParallelStrategy:
            return isinstance(instance, Strategy) and not isinstance(instance, SingleDeviceStrategy)
        return super().__instancecheck__(instance)


class ParallelStrategy(Strategy, metaclass=_SeveralRanks):
    """`Strategy`. Every strategy but `SingleDeviceStrategy` counts as an instance."""
