"""Lightning's class for a precision under XLA."""

from fabric.plugins.precision._named import NamedPrecision


class XLAPrecision(NamedPrecision):
    """The named precision."""
