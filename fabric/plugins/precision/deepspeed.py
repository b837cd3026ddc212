"""Lightning's class for a precision under DeepSpeed."""

from fabric.plugins.precision._named import NamedPrecision


class DeepSpeedPrecision(NamedPrecision):
    """The named precision."""
