"""Reading numbers from environment variables."""

from collections.abc import Mapping

from fabric.errors import ConfigError


def number_in(env: Mapping[str, str], name: str, default: int | None = None) -> int:
    """The whole number that an environment variable holds."""
    value = env.get(name, str(default))
    if not value.strip().isdecimal():
        raise ConfigError(f"The environment variable {name}={env.get(name)!r} must be a whole number. Set it to one.")
    return int(value)


def optional_number(env: Mapping[str, str], name: str) -> int | None:
    """The same, or None if the variable is not set."""
    return number_in(env, name) if name in env else None
