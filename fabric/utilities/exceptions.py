"""Lightning's name for `ConfigError`."""

from fabric.errors import ConfigError as MisconfigurationException

__all__ = ["MisconfigurationException"]
