"""The names that programs import from Lightning's connector."""

import os
from typing import TypeAlias

from fabric._core.config.settings import PrecisionName
from fabric.plugins import ClusterEnvironment, Precision

_PLUGIN_INPUT: TypeAlias = Precision | ClusterEnvironment
_PRECISION_INPUT: TypeAlias = PrecisionName


def _is_using_cli() -> bool:
    """Whether `fabric run` has started this process."""
    return os.environ.get("LT_CLI_USED") == "1"
