"""Lightning's registry of strategies, which here only lists their names."""

from typing import Any, NoReturn

from fabric._core.config.settings import LIGHTNINGS_STRATEGIES, STRATEGIES
from fabric.errors import ConfigError


class _StrategyNames(tuple[str, ...]):
    """Lightning's registry, for checking a name against."""

    def available_strategies(self) -> list[str]:
        return list(self)

    keys = available_strategies

    def register(self, name: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(f"{name!r} cannot be registered. Pass an instance of your strategy to Fabric(strategy=...).")


STRATEGY_REGISTRY = _StrategyNames(name for name in (*STRATEGIES, *LIGHTNINGS_STRATEGIES) if name != "auto")
