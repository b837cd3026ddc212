"""Lightning's category for warnings that may be false alarms."""

import warnings


class PossibleUserWarning(UserWarning):
    """A category for warnings that may be false alarms. fabric itself issues none of it."""


def disable_possible_user_warnings(module: str = "") -> None:
    """Ignore each `PossibleUserWarning`, or those of one module."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning, module=module)
